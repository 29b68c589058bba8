// The pieces that several pages share.

import { fill, h, icon } from "./dom.js";
import FLAG_WORDS from "./flag-words.js";
import { inScreenWords } from "./wording.js";

export const heading = (title, lead, ...actions) =>
  h("div.heading", h("div", h("h1", title), lead && h("p.lead", lead)), h("div.actions", actions));

export const card = (title, ...content) => h("section.card", h("h2", title), content);

export const pill = (status, label = status) => h(`span.pill.${status}`, label);

/** Says that a model sleeps, or that a request is waking it. */
export const sleep = (asleep, waking) =>
  waking ? pill("pending", "waking") : asleep && h("span.tag.asleep", "asleep");

export const flagTags = (flags) =>
  flags.map((flag) => h("span.tag.flaw", FLAG_WORDS[flag] ?? flag));

/** What the stress check found wrong with a model's replies. */
export const flags = (names) =>
  names?.length > 0 &&
  h("div.flags", { title: "The stress check found this in many of its replies." }, flagTags(names));

/** What tells a model from others of its name. */
export const differs = (model) => model.differs && h("small.differs", model.differs);

/** What stands between backticks is a command. */
export const worded = (message) =>
  inScreenWords(message)
    .split(/`([^`]+)`/)
    .map((piece, i) => (i % 2 ? h("code", piece) : piece));

export const problem = (message) => h("p.notice.bad", { role: "alert" }, worded(message));

export const notice = (message) => h("p.notice", worded(message));

export const empty = (title, advice, action) =>
  h("div.card.empty", h("h2", title), h("p", advice), action);

export const field = (label, control, hint) =>
  h("label.field", h("span", label), control, hint && h("small", hint));

export const submitButton = (me) =>
  me.role !== "voter" &&
  h("a.button.primary", { href: "#/submit" }, icon("submit"), "Submit a model");

export const submissionLink = (id) => `#/submissions/${encodeURIComponent(id)}`;

export const sweepLink = (id) => `#/sweeps/${encodeURIComponent(id)}`;

export const runLink = (run) => `#/submissions?${new URLSearchParams({ search: run })}`;

export const owns = (me, row) =>
  me.role === "admin" || (me.role === "developer" && row.developer_uid === me.name);

export const options = (values) => values.map((value) => h("option", { value }, value));

/** Each of `columns` is a header and its classes. */
export const table = (columns, rows) =>
  h(
    "table",
    h(
      "thead",
      h(
        "tr",
        columns.map(([label, kind]) => h(`th.${kind}`, { scope: "col" }, label)),
      ),
    ),
    h("tbody", rows),
  );

/** A button that ignores the second click of two, which was meant for what stood there before. */
export const action = (label, outlet, work, more) =>
  h(
    "button",
    {
      onclick: ({ detail, currentTarget }) => detail > 1 || attempt(outlet, [currentTarget], work),
      ...more,
    },
    label,
  );

/** Runs `work` with `controls` disabled, and shows in `outlet` why it failed. True if it did not. */
export async function attempt(outlet, controls, work) {
  fill(outlet);
  for (const control of controls) control.disabled = true;
  try {
    await work();
    return true;
  } catch (error) {
    fill(outlet, problem(error.message));
    outlet.scrollIntoView({ block: "nearest" });
    return false;
  } finally {
    for (const control of controls) control.disabled = false;
  }
}
