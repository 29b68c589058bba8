// A comparison's answer. The console and the saved file both show it, so it calls no gateway.

import { h } from "./dom.js";
import * as format from "./format.js";
import { card, flagTags, heading, pill, problem, table, worded } from "./parts.js";
import { plots } from "./report-plots.js";
import { replies } from "./report-replies.js";

const TONES = { done: "deployed", failed: "failed", cancelled: "inactive" };

export const statusPill = (status) => pill(TONES[status] ?? "pending", status);

export const subject = ({ data_name }) => `Comparison on ${data_name}`;

export const extent = ({ rows, examples }) =>
  `${format.count(rows.length, "candidate")}, ${format.count(examples, "example")}`;

export const comparisonHeading = (comparison, ...actions) =>
  heading(
    [subject(comparison), " ", statusPill(comparison.status)],
    [extent(comparison), format.moment(comparison.timestamp), comparison.comparison_id].join(" · "),
    ...actions,
  );

const figure = (write, value, interval) =>
  h("td.figure", h("b", write(value)), h("small", format.interval(interval, write)));

function standings({ rows, winner, verdict, loss_unit }, linkTo) {
  const [losses, evals, wins] = ["loss", "eval_loss", "win_rate"].map((name) =>
    rows.some((row) => row[name] != null),
  );
  const columns = [
    ["#", "place"],
    ["Candidate", "candidate"],
    losses && [["Loss", h("small", loss_unit)], "figure"],
    evals && [["eval_loss", h("small", "the trainer's")], "figure"],
    wins && ["Win rate", "figure"],
  ];
  const shown = (row, i) =>
    h(
      row.submission_id === winner ? "tr.won" : "tr",
      h("td.place", h("span.badge", verdict && (row.loss ?? row.win_rate) != null ? i + 1 : "–")),
      h(
        "td.candidate",
        h(
          "div.tagged",
          h(linkTo ? "a.name" : "span.name", { href: linkTo?.(row.submission_id) }, row.label),
          row.label !== row.submission_id &&
            h("small", { title: row.model_repo }, row.submission_id),
          row.submission_id === winner && h("span.tag.keep", "keep"),
          flagTags(row.flags),
        ),
        row.error && h("small.error", worded(row.error)),
      ),
      losses && figure(format.loss, row.loss, row.loss_interval),
      evals && h("td.figure", format.loss(row.eval_loss)),
      wins && figure(format.percent, row.win_rate, row.win_interval),
    );
  return h(
    "div.card.flush.standings",
    table(columns.filter(Boolean), rows.map(shown)),
    (losses || wins) &&
      h(
        "small.footnote",
        "Intervals are at 95%.",
        losses &&
          " Those of the loss are paired: a candidate whose interval leaves out the best loss is worse than the best.",
        wins && " A win rate is the average against the other candidates.",
      ),
  );
}

function judge(judging) {
  const byModel = judging.labelled_by === "model";
  const tile = (label, value, hint) =>
    h("div.tile", h("span", label), h("b", value), h("small", hint));
  const counts = [
    ["Calls made", judging.calls],
    ["Answers from the cache", judging.cached],
    ["Rate limited (429)", judging.rate_limited],
    ["Time-outs", judging.timeouts],
    ["Other errors", judging.errors],
    ["Unparsable answers", judging.unparsable],
    ["Replies that addressed the judge, and lost", judging.steering],
  ];
  return card(
    ["The judge", h("span.tag", byModel ? "model-labelled" : "voted blind by a person")],
    byModel && h("p.code.faint", judging.name),
    h(
      "div.trust",
      tile(
        "Pairs judged",
        format.whole(judging.pairs),
        !byModel &&
          judging.cached > 0 &&
          `${format.whole(judging.cached)} by your votes in earlier comparisons`,
      ),
      judging.self_agreement != null &&
        tile(
          "Agrees with itself",
          format.percent(judging.self_agreement),
          "when the two replies swap places",
        ),
      byModel &&
        tile(
          "Agrees with you",
          format.percent(judging.own_agreement),
          judging.own_votes
            ? `on ${format.count(judging.own_votes, "pair")} that you voted on`
            : "You have voted on none of its pairs.",
        ),
      judging.length_bias != null &&
        tile(
          "Length bias",
          format.points(judging.length_bias),
          "of win rate for twice the length. It has been taken out.",
        ),
    ),
    byModel &&
      h(
        "dl.counts",
        counts.map(([label, count]) => h("div", h("dt", label), h("dd", format.whole(count)))),
      ),
  );
}

/** `linkTo(submission_id)` is where a candidate's name leads, if anywhere. */
export function answer({ comparison, samples }, linkTo) {
  const { verdict, winner, error, judging, notes, rows } = comparison;
  return h(
    "div.answer",
    error && problem(error),
    verdict && h(`p.card.verdict.${winner ? "decided" : ""}`, verdict),
    !verdict && !error && h("p.notice", `It is ${comparison.status}, and has no verdict.`),
    standings(comparison, linkTo),
    notes.length > 0 &&
      card(
        "Notes",
        h(
          "ul.notes",
          notes.map((note) => h("li", note)),
        ),
      ),
    plots(comparison),
    judging && judge(judging),
    replies(samples, rows),
  );
}
