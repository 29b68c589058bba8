// The leaderboard: a table and a plot for each pool of models that battles connect.

import { poll } from "./api.js";
import { chart, line } from "./charts.js";
import { fill, h, svg } from "./dom.js";
import * as format from "./format.js";
import {
  card,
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
const MOST_POINTS = 40;
const COLUMNS = [
  ["#", "rank"],
  ["Model", "model"],
  ["Rating", "figure"],
  ["95% interval", "range"],
  ...["Battles", "Won", "Req/s", "Friendly"].map((label) => [label, "figure.wide"]),
];

const throughput = (row) => row.throughput_at_slo ?? row.throughput_3p7s;

function modelCell(row, me) {
  const link = owns(me, row) && submissionLink(row.submission_id);
  return h(
    "td.model",
    h(link ? "a.name" : "span.name", { href: link }, row.model_name),
    h("small", row.status !== "deployed" && pill(row.status), row.model_repo),
    flags(row.flags),
  );
}

function rangeCell(row, least, most) {
  const [low, high] = row.celo_interval;
  const share = (value) => `${((value - least) / (most - least || 1)) * 100}%`;
  return h(
    "td.range",
    h(
      "div.track",
      { role: "img", "aria-label": `${format.rating(low)} to ${format.rating(high)}` },
      h("i.span", { style: { left: share(low), width: share(least + high - low) } }),
      h("i.dot", { style: { left: share(row.celo_rating) } }),
    ),
  );
}

function ranking(rows, me) {
  const ends = rows.flatMap((row) => row.celo_interval);
  const [least, most] = [Math.min(...ends), Math.max(...ends)];
  const shown = (row) =>
    h(
      row.status === "deployed" ? "tr" : "tr.retired",
      h("td.rank", h("span.badge", row.rank)),
      modelCell(row, me),
      h(
        "td.figure",
        h("b", format.rating(row.celo_rating)),
        h("small", row.celo_interval.map((end) => format.rating(end)).join("–")),
      ),
      rangeCell(row, least, most),
      h("td.figure.wide", format.whole(row.num_battles)),
      h("td.figure.wide", format.percent(row.win_ratio)),
      h("td.figure.wide", format.fixed(throughput(row))),
      h("td.figure.wide", format.fixed(row.family_friendly_score)),
    );
  return h("div.card.flush", table(COLUMNS, rows.map(shown)));
}

function plot(rows) {
  const title = "Rating against throughput";
  const points = rows.filter((row) => throughput(row) != null).slice(0, MOST_POINTS);
  if (!points.length)
    return card(title, h("p.faint", "None of these has a throughput from its profile yet."));
  const unbeaten = points.filter((row, i) =>
    points.slice(0, i).every((better) => throughput(better) < throughput(row)),
  );
  const mark = (x, y, row) => {
    const across = x(throughput(row));
    return svg(
      `g.point.${unbeaten.includes(row) ? "unbeaten" : ""}`,
      svg(
        "title",
        `${row.model_name}: ${format.rating(row.celo_rating)} at ${format.fixed(throughput(row))} req/s`,
      ),
      line(
        "whisker",
        row.celo_interval.map((end) => [across, y(end)]),
      ),
      svg("circle", { cx: across, cy: y(row.celo_rating), r: 10 }),
      svg("text", { x: across, y: y(row.celo_rating) + 4 }, row.rank),
    );
  };
  return card(
    title,
    chart({
      description: title,
      height: 408,
      across: {
        label: "Requests a second at the latency target",
        values: [0, ...points.map(throughput)],
      },
      up: { label: "Rating", values: points.flatMap((row) => row.celo_interval) },
      marks: (x, y) => [
        line(
          "frontier",
          unbeaten.map((row) => [x(throughput(row)), y(row.celo_rating)]),
        ),
        points.map((row) => mark(x, y, row)).reverse(),
      ],
    }),
    h("small", "Numbers are ranks. No model is both better and faster than one on the line."),
  );
}

function unrated(rows, me) {
  const shown = (row) =>
    h(
      "tr",
      modelCell(row, me),
      h("td.figure", format.fixed(throughput(row))),
      h("td.figure", format.fixed(row.family_friendly_score)),
    );
  const columns = [
    ["Model", "model"],
    ["Req/s", "figure"],
    ["Friendly", "figure"],
  ];
  return [h("h2.group", "No votes yet"), h("div.card.flush", table(columns, rows.map(shown)))];
}

function board(rows, me) {
  const pools = Map.groupBy(
    rows.filter((row) => row.rank != null),
    (row) => JSON.stringify([row.ranking_group, row.pool]),
  );
  const waiting = rows.filter(
    (row) => row.rank == null && !["failed", "torndown"].includes(row.status),
  );
  if (!pools.size && !waiting.length) {
    return empty(
      "No models yet",
      "Deploy two, and let people vote on their replies.",
      submitButton(me),
    );
  }
  return [
    [...pools.values()].map((pool) => [
      pools.size > 1 &&
        h(
          "h2.group",
          pool[0].ranking_group,
          h("small", `${pool.length} models, ranked only against each other`),
        ),
      h("div.pool", ranking(pool, me), plot(pool)),
    ]),
    waiting.length > 0 && unrated(waiting, me),
    rows.length === MOST_ROWS &&
      h("p.faint", `These are the first ${MOST_ROWS}. The API has them all.`),
  ];
}

export default async function leaderboard({ me, signal }) {
  const content = h("div");
  const only = h("input", { type: "checkbox", onchange: () => look() });
  const path = () => `/leaderboard?limit=${MOST_ROWS}${only.checked ? "&status=deployed" : ""}`;
  const look = await poll(path, signal, 10, (rows) => {
    // An id that is a number would be put first by the browser, so the ranks give the order.
    const ordered = Object.values(rows).sort(
      (a, b) => (a.rank ?? Infinity) - (b.rank ?? Infinity) || 0,
    );
    fill(content, board(ordered, me));
  });
  const lead = "Rated by blind votes, on the Elo scale.";
  const vote = h("a.button.primary", { href: "#/battle" }, "Vote in a battle");
  return [heading("Leaderboard", lead, h("label.check", only, "Only deployed"), vote), content];
}
