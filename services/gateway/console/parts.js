// The pieces that several pages share.

import { fill, h, icon } from "./dom.js";
import FLAG_WORDS from "./flag-words.js";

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
  h(
    "div.flags",
    { title: "The stress check found this in many of its replies." },
    flagTags(names),
  );

export const problem = (message) => h("p.notice.bad", { role: "alert" }, message);

export const empty = (title, advice, action) =>
  h("div.card.empty", h("h2", title), h("p", advice), action);

export const field = (label, control, hint) =>
  h("label.field", h("span", label), control, hint && h("small", hint));

export const submitButton = (me) =>
  me.role !== "voter" &&
  h("a.button.primary", { href: "#/submit" }, icon("submit"), "Submit a model");

export const submissionLink = (id) => `#/submissions/${encodeURIComponent(id)}`;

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
