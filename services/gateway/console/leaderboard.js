// The leaderboard: a verdict, a table and a plot for each pool of models that battles connect.

import { remembered } from "./address.js";
import { poll } from "./api.js";
import { h, refill } from "./dom.js";
import * as format from "./format.js";
import { frontier, throughput } from "./frontier.js";
import {
  differs,
  empty,
  flags,
  heading,
  owns,
  pill,
  submissionLink,
  submitButton,
  table,
} from "./parts.js";

const MOST_ROWS = 500;
const MEASURED = ["Requests/s", "Family-friendly"].map((label) => [label, "figure.wide"]);
const COLUMNS = [
  ["#", "rank"],
  ["Model", "model"],
  ["Rating", "figure"],
  ["95% interval", "range"],
  ["Battles", "figure.wide"],
  ...MEASURED,
];

const speed = (row) =>
  throughput(row) == null && row.throughput_at_least != null
    ? `over ${format.fixed(row.throughput_at_least)}`
    : format.fixed(throughput(row));

function modelCell(row, me) {
  const link = owns(me, row) && submissionLink(row.submission_id);
  const friendly = row.family_friendly_score;
  const figures = [
    row.num_battles && format.count(row.num_battles, "battle"),
    (throughput(row) ?? row.throughput_at_least) != null && `${speed(row)} req/s`,
    friendly != null &&
      `friendly ${format.fixed(friendly)} (${format.interval(row.family_friendly_interval, format.fixed)})`,
  ];
  return h(
    "td.model",
    h(link ? "a.name" : "span.name", { href: link }, row.model_name),
    differs(row),
    h("small", row.status !== "deployed" && pill(row.status), row.model_repo),
    row.retired_because && h("small.why", row.retired_because),
    h("small.compact", figures.filter(Boolean).join(" · ")),
    flags(row.flags),
  );
}

const measuredCells = (row) => [
  h("td.figure.wide", speed(row)),
  h(
    "td.figure.wide.friendly",
    format.fixed(row.family_friendly_score),
    h("small", format.interval(row.family_friendly_interval, format.fixed)),
  ),
];

/** What lies beyond `least` or `most` runs off the track. */
function track({ steady_rating, steady_interval }, least, most) {
  const share = (value) => Math.min(1, Math.max(0, (value - least) / (most - least || 1))) * 100;
  const [low, high] = steady_interval.map(share);
  return h(
    "div.track",
    { "aria-hidden": "true" },
    h("i.span", { style: { left: `${low}%`, width: `${high - low}%` } }),
    h("i.dot", { style: { left: `${share(steady_rating)}%` } }),
  );
}

const isMuted = (row) => row.provisional || row.status !== "deployed";

function ranking({ ranked, provisional, keep }, needed, me) {
  const ends = (ranked.length > 1 ? ranked : [...ranked, ...provisional]).flatMap(
    (row) => row.steady_interval,
  );
  const shown = (row) =>
    h(
      `tr.${row.submission_id === keep ? "won" : ""}.${isMuted(row) ? "muted" : ""}`,
      h("td.rank", h("span.badge", row.rank ?? "–")),
      modelCell(row, me),
      h(
        "td.figure.rating",
        h("b", format.rating(row.steady_rating)),
        h("small", format.interval(row.steady_interval, format.rating)),
      ),
      h("td.range", track(row, Math.min(...ends), Math.max(...ends))),
      h(
        "td.figure.wide",
        format.whole(row.num_battles),
        h("small", `${format.percent(row.win_ratio)} won`),
      ),
      measuredCells(row),
    );
  const divider = h(
    "tr.divider",
    h(
      "td",
      { colspan: COLUMNS.length },
      h("b", "Provisional"),
      ` until they have ${needed} battles`,
    ),
  );
  const rows = [ranked.map(shown), provisional.length > 0 && divider, provisional.map(shown)];
  return h("div.card.flush", table(COLUMNS, rows));
}

const withoutVotes = (rows, me) => [
  h("h2.group", "No votes yet"),
  h(
    "div.card.flush.unrated",
    table(
      [["Model", "model"], ...MEASURED],
      rows.map((row) => h("tr", modelCell(row, me), measuredCells(row))),
    ),
  ),
];

function board({ pools, unrated, ranked_from_battles }, me) {
  const rows = pools.flatMap((pool) => [...pool.ranked, ...pool.provisional]).concat(unrated);
  if (!rows.length) {
    const advice = "Deploy two, and let people vote on their replies.";
    return empty("No models yet", advice, submitButton(me));
  }
  return [
    pools.map((pool) => [
      pools.length > 1 &&
        h("h2.group", pool.ranking_group, h("small", "These are ranked only against each other.")),
      h(`p.card.verdict.${pool.keep ? "decided" : ""}`, pool.verdict),
      h("div.pool", ranking(pool, ranked_from_battles, me), frontier(pool.ranked)),
    ]),
    unrated.length > 0 && withoutVotes(unrated, me),
    rows.length === MOST_ROWS &&
      h("p.pager.faint", `These are ${MOST_ROWS}: those in service, and the best of the rest.`),
  ];
}

export default async function leaderboard({ me, signal }) {
  const content = h("div.board");
  const box = (name, value) =>
    h("input", { type: "checkbox", name, value, onchange: () => look() });
  const [only, failed] = [box("status", "deployed"), box("failed", "true")];
  const query = remembered(only, failed);
  const show = (found) => refill(content, board(found, me));
  const look = await poll(() => `/board?${query()}`, signal, 5, show);
  return [
    heading(
      "Leaderboard",
      "Rated by blind votes. A model 100 points ahead wins about two battles in three.",
      h("label.check", only, "Only deployed"),
      h("label.check", failed, "Show failed"),
      h("a.button.primary", { href: "#/battle" }, "Vote in a battle"),
    ),
    content,
  ];
}
