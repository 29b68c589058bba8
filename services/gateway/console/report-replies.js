// What was asked, and the replies of the chosen candidates side by side.

import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { flagTags } from "./parts.js";

const PAGE = 10;
const MOST_COLUMNS = 4;

const said = ({ role, content, tool_calls }) =>
  h(
    "div.said",
    h("small", role),
    content && h("p", { dir: "auto" }, content),
    tool_calls && h("pre", JSON.stringify(tool_calls, null, 2)),
  );

/** The last message, with those before it folded away unless `open`. */
export function asked(messages, open) {
  const spoken = messages.filter((message) => message.content || message.tool_calls);
  const earlier = spoken.slice(0, -1);
  return h(
    "div.asked",
    earlier.length > 0 &&
      h(
        "details",
        { open },
        h("summary", format.count(earlier.length, "earlier message")),
        earlier.map(said),
      ),
    spoken.slice(-1).map(said),
  );
}

export const reply = (text) => h("p.reply", { dir: "auto" }, text.trim() && text);

const column = (row, written) =>
  h(
    "div.written",
    h("h3.tagged", row.label, written && flagTags(written.flags)),
    written && !written.refusal
      ? reply(written.text)
      : h("p.faint", "It has no reply to this one. ", written?.refusal),
    written?.notes.map((note) => h("small", note)),
  );

export function replies(samples, rows) {
  const writers = rows.filter((row) => samples.some((each) => each.replies[row.submission_id]));
  if (!writers.length) return null;
  const chosen = writers.slice(0, 2);
  const [pickers, list] = [h("div.pickers"), h("div.samples")];
  const columns = new Map(); // of each sample that is shown

  const fillColumns = (element, sample) =>
    fill(
      element,
      chosen.map((row) => column(row, sample.replies[row.submission_id])),
    );
  const redraw = () => columns.forEach((sample, element) => fillColumns(element, sample));

  function shown(sample) {
    const element = fillColumns(h("div.columns"), sample);
    columns.set(element, sample);
    return h(
      "article.card.sample",
      { tabindex: -1 },
      h("small.line", `Line ${sample.line}`),
      asked(sample.messages),
      element,
      sample.reference != null &&
        h("div.written.reference", h("h3", "Reference"), reply(sample.reference)),
    );
  }

  const more = h("button", { onclick: () => showMore()[0].focus() });
  function showMore() {
    const added = samples.slice(columns.size, columns.size + PAGE).map(shown);
    list.append(...added);
    fill(more, `Show more (${format.whole(samples.length - columns.size)} left)`);
    if (columns.size === samples.length) more.remove();
    return added;
  }

  function picker(row, i) {
    function onchange({ target }) {
      chosen[i] = writers[target.selectedIndex];
      redraw();
    }
    return h(
      "select",
      { "aria-label": `Column ${i + 1}`, onchange },
      writers.map((each) => h("option", { selected: each === row }, each.label)),
    );
  }

  const resize = (label, change) =>
    h(
      "button",
      {
        onclick() {
          change();
          showPickers();
          redraw();
          [...pickers.querySelectorAll("select")].at(-1).focus();
        },
      },
      label,
    );
  const showPickers = () =>
    fill(
      pickers,
      chosen.map(picker),
      chosen.length < Math.min(MOST_COLUMNS, writers.length) &&
        resize("Add a column", () => chosen.push(writers.find((row) => !chosen.includes(row)))),
      chosen.length > 2 && resize("Remove one", () => chosen.pop()),
    );

  const section = h(
    "section.replies",
    h(
      "div.group",
      h("h2", "Replies"),
      writers.length > 1 && h("small", "The most different first."),
    ),
    writers.length > 2 && showPickers(),
    list,
    h("div.pager", more),
  );
  showMore();
  return section;
}
