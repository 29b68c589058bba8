// The list of the visitor's submissions, or of one sweep's, and what they have cost.

import { remembered } from "./address.js";
import { poll } from "./api.js";
import { fill, h, refill } from "./dom.js";
import * as format from "./format.js";
import { guide } from "./guide.js";
import {
  differs,
  empty,
  flags,
  heading,
  options,
  pill,
  runLink,
  sleep,
  submissionLink,
  submitButton,
  sweepLink,
  table,
} from "./parts.js";

const PAGE = 50;
const STATUSES = ["pending", "deployed", "failed", "inactive", "torndown"];
const COLUMNS = [
  ["Model", "model"],
  ["Status", "state"],
  ["Developer", "wide"],
  ["Submitted", "wide"],
  ["Device time", "figure.wide"],
  ["Rating", "figure.wide"],
];
const COST_COLUMNS = [
  ["Developer", "model"],
  ["Submissions", "figure"],
  ["Device time", "figure"],
];

const shown = (row) =>
  h(
    "tr",
    h(
      "td.model",
      h("a.name", { href: submissionLink(row.submission_id) }, row.model_name),
      differs(row),
      h("small", row.model_repo, row.model_name !== row.submission_id && ` · ${row.submission_id}`),
      h(
        "div.flags",
        row.sweep_id && h("a.tag", { href: sweepLink(row.sweep_id) }, "In a sweep"),
        row.run && h("a.tag", { href: runLink(row.run) }, `Run ${row.run}`),
        row.setup.adapter && h("span.tag", `Adapter, ${row.setup.adapter}`),
      ),
      flags(row.flags),
    ),
    h(
      "td.state",
      pill(row.status),
      sleep(row.asleep, row.stage === "wake"),
      row.stage && row.stage !== "wake" && h("small", row.stage.replace("_", " ")),
    ),
    h("td.wide.by", row.developer_uid ?? "–"),
    h("td.wide.when", format.moment(row.timestamp)),
    h("td.figure.wide", format.deviceTime(row.device_seconds)),
    h(
      "td.figure.wide",
      format.rating(row.steady_rating),
      row.provisional && h("small", "provisional"),
    ),
  );

const cost = (row) =>
  h(
    "tr",
    h("td.model", h("span", row.developer_uid ?? "The operator")),
    h("td.figure", format.whole(row.submissions)),
    h("td.figure", format.deviceTime(row.device_seconds)),
  );

const costs = (developers) =>
  developers.length > 0 && [
    h(
      "div.group",
      h("h2", "What it has cost"),
      h("small", "Torn down submissions too. The users of a service share its time equally."),
    ),
    h("div.card.flush", table(COST_COLUMNS, developers.map(cost))),
  ];

export default async function submissions({ me, signal, id: sweep = "" }) {
  const skipped = h("input", { type: "hidden", name: "offset" });
  const turnTo = (first) => () => {
    skipped.value = first > 0 ? first : "";
    look();
  };
  const search = h("input", {
    type: "search",
    name: "search",
    placeholder: "Search",
    "aria-label": "Search",
    oninput: turnTo(0),
  });
  const status = h(
    "select",
    { name: "status", "aria-label": "Status", onchange: turnTo(0) },
    h("option", { value: "" }, "Any status"),
    options(STATUSES),
  );
  const filters = remembered(search, status, skipped);
  const [content, compare] = [h("div"), h("a.button", "Compare these")];

  const pager = (total, offset) =>
    h(
      "div.pager",
      h("button", { disabled: offset === 0, onclick: turnTo(offset - PAGE) }, "Newer"),
      h("span.faint", `${offset + 1}–${Math.min(total, offset + PAGE)} of ${format.whole(total)}`),
      h("button", { disabled: offset + PAGE >= total, onclick: turnTo(offset + PAGE) }, "Older"),
    );

  function show({ total, submissions }) {
    const deployed = submissions.filter((row) => row.status === "deployed");
    const ids = new URLSearchParams(deployed.map((row) => ["id", row.submission_id]));
    compare.href = `#/comparisons/new?${ids}`;
    compare.hidden = deployed.length < 2 || !(sweep || search.value);
    if (!total) {
      const isFiltered = sweep || filters().size;
      return fill(
        content,
        isFiltered
          ? empty("Nothing matches", "Try other words, or any status.")
          : empty("No submissions yet", "Submit a model, or start from one of the ways below."),
      );
    }
    if (!submissions.length) {
      const back = h("button", { onclick: turnTo(0) }, "Show the newest");
      return fill(content, empty("Nothing is this old", "The list has become shorter.", back));
    }
    refill(
      content,
      h("div.card.flush", table(COLUMNS, submissions.map(shown))),
      total > PAGE && pager(total, Number(skipped.value)),
    );
  }

  const fixed = new URLSearchParams({ sweep_id: sweep, limit: PAGE });
  const look = await poll(() => `/submissions?${fixed}&${filters()}`, signal, 3, show);
  const spent = h("section.costs");
  if (!sweep)
    await poll(
      () => "/costs",
      signal,
      10,
      ({ developers }) => fill(spent, costs(developers)),
    );
  const quota =
    me.most_live_models != null &&
    `${me.live_models} of your ${me.most_live_models} places are in use.`;
  return [
    sweep
      ? heading(sweep, "A sweep: one submission for each value that is tried.")
      : heading("Submissions", quota || "Everybody's, the newest first.", submitButton(me)),
    h("div.filters", search, status, compare),
    content,
    spent,
    !sweep && guide(),
  ];
}
