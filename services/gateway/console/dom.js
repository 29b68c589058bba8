// Builds elements. A string is only ever added as a text node, so markup in it stays text.

const SVG = "http://www.w3.org/2000/svg";

function build(create, selector, parts) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  element.classList.add(...classes.filter(Boolean));
  const hasAttributes = parts[0]?.constructor === Object;
  for (const [name, value] of Object.entries(hasAttributes ? parts.shift() : {})) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, parts);
}

/** `h("a.button", {href}, "text", child)`. The attributes may be left out. */
export const h = (selector, ...parts) =>
  build((tag) => document.createElement(tag), selector, parts);

export const svg = (selector, ...parts) =>
  build((tag) => document.createElementNS(SVG, tag), selector, parts);

/** Replaces the children. Null, false and "" are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Like `fill`, but the focus stays on its link or button, if that is drawn again. */
export function refill(element, ...children) {
  const focused = document.activeElement;
  const alike = () =>
    [...element.querySelectorAll("a, button")].filter((each) => each.isEqualNode(focused));
  const place = alike().indexOf(focused);
  fill(element, children);
  alike()[place]?.focus({ preventScroll: true });
}

/** Elsewhere, to focus a field would cover half the screen with keys. */
export const hasKeyboard = () => matchMedia("(pointer: fine)").matches;

const ICONS = {
  leaderboard: "M5 20v-7M12 20V4M19 20V9",
  submissions: "M4 6h16M4 12h16M4 18h10",
  comparisons: "M4 4v16h16M8 7l4 8 4-5 4 2",
  submit: "M12 5v14M5 12h14",
  chat: "M5 4h14a2 2 0 0 1 2 2v9a2 2 0 0 1-2 2h-7l-5 4v-4H5a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2z",
  battle: "M4 4l13 13M14 20l6-6M17 17l3 3M20 4L7 17M10 20l-6-6M7 17l-3 3",
  send: "M12 19V5M6 11l6-6 6 6",
  thumb:
    "M7 11v9H4v-9zM7 11l4-7a2.5 2.5 0 0 1 2.5 3l-.5 3h5a2 2 0 0 1 2 2.4l-1.2 6a2 2 0 0 1-2 1.6H7",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
