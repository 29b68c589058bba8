// The list of the visitor's submissions.

import { poll } from "./api.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { empty, heading, options, pill, submissionLink, submitButton, table } from "./parts.js";

const PAGE = 50;
const STATUSES = ["pending", "deployed", "failed", "inactive", "torndown"];
const COLUMNS = [
  ["Model", "model"],
  ["Status", "state"],
  ["Developer", "wide"],
  ["Submitted", "wide"],
  ["Rating", "figure.wide"],
];

const shown = (row) =>
  h(
    "tr",
    h(
      "td.model",
      h("a.name", { href: submissionLink(row.submission_id) }, row.model_name),
      h("small", row.model_repo, row.model_name !== row.submission_id && ` · ${row.submission_id}`),
    ),
    h("td.state", pill(row.status), row.stage && h("small", row.stage.replace("_", " "))),
    h("td.wide.by", row.developer_uid ?? "–"),
    h("td.wide.when", format.moment(row.timestamp)),
    h("td.figure.wide", format.rating(row.celo_rating)),
  );

export default async function submissions({ me, signal }) {
  let offset = 0;
  const turnTo = (first) => () => {
    offset = first;
    look();
  };
  const search = h("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search",
    oninput: turnTo(0),
  });
  const status = h(
    "select",
    { "aria-label": "Status", onchange: turnTo(0) },
    h("option", { value: "" }, "Any status"),
    options(STATUSES),
  );
  const content = h("div");

  const pager = (total) =>
    h(
      "div.pager",
      h("button", { disabled: offset === 0, onclick: turnTo(offset - PAGE) }, "Newer"),
      h("span.faint", `${offset + 1}–${Math.min(total, offset + PAGE)} of ${format.whole(total)}`),
      h("button", { disabled: offset + PAGE >= total, onclick: turnTo(offset + PAGE) }, "Older"),
    );

  function show({ total, submissions }) {
    if (!total)
      return fill(
        content,
        empty("No submissions", "Nothing matches, or nothing has been submitted yet."),
      );
    fill(
      content,
      h("div.card.flush", table(COLUMNS, submissions.map(shown))),
      total > PAGE && pager(total),
    );
  }

  const query = () =>
    new URLSearchParams({ search: search.value.trim(), status: status.value, offset, limit: PAGE });
  const look = await poll(() => `/submissions?${query()}`, signal, 3, show);
  const quota =
    me.most_live_models != null &&
    `${me.live_models} of your ${me.most_live_models} places are in use.`;
  return [
    heading("Submissions", quota || "Everybody's, the newest first.", submitButton(me)),
    h("div.filters", search, status),
    content,
  ];
}
