// What a record looks like: its figures, latency curve, sampling and fields.

import { chart, line } from "./charts.js";
import { h, svg } from "./dom.js";
import * as format from "./format.js";
import { card, flags, runLink, submissionLink, sweepLink, worded } from "./parts.js";
import { SAMPLING, TEMPLATES } from "./wording.js";

const MOST_NAMED = 8;

export function figures(record) {
  const { profile, stress, family_friendly: friendly } = record;
  const { rating, interval } = record.rating?.steady ?? {
    rating: record.celo_rating,
    interval: record.celo_interval,
  };
  const tile = (label, value, note) =>
    h("div.card.tile", h("span", label), h("b", value), h("small", worded(note)));
  return [
    tile(
      "Rating",
      format.rating(rating),
      interval
        ? `${format.interval(interval, format.rating) || "The anchor"}, ${format.count(record.num_battles, "battle")}`
        : "No votes yet",
    ),
    tile(
      "Throughput",
      format.fixed(profile?.throughput_at_slo ?? record.throughput_3p7s),
      profile
        ? (profile.throughput_at_slo_reason ??
            `req/s at a mean of ${format.seconds(profile.slo_seconds ?? 3.7)}`)
        : "Not profiled",
    ),
    tile(
      "Family-friendly",
      format.fixed(friendly?.score),
      friendly
        ? (friendly.reason ??
            `${format.interval(friendly.interval, format.fixed)}, ${friendly.count} replies`)
        : "Not scored",
    ),
    tile(
      "Stress check",
      format.seconds(stress?.percentiles?.["70"]),
      stress
        ? `70th percentile; the gate is ${format.seconds(stress.gate_seconds)}`
        : "Not checked",
    ),
  ];
}

export function latencyCurve(profile) {
  const levels = profile?.latencies;
  if (!levels?.length) return h("p.faint", "The profile draws this once it has run.");
  const target = profile.slo_seconds ?? 3.7;
  const sizes = levels.map((level) => level.batch_size);
  const curve = (x, y, name) => levels.map((level) => [x(level.batch_size), y(level[name])]);
  const dot = (x, y, level) =>
    svg(
      "circle.level",
      { cx: x(level.batch_size), cy: y(level.latency_mean), r: 4 },
      svg(
        "title",
        `${level.batch_size} at once: ${format.seconds(level.latency_mean)}, ${format.fixed(level.throughput)} req/s`,
      ),
    );
  return [
    chart({
      description: "Latency against concurrency",
      height: 230,
      across: { label: "Requests at once", values: [0, ...sizes] },
      up: { label: "Seconds", values: [0, target, ...levels.map((level) => level.latency_p90)] },
      marks: (x, y) => [
        svg("polygon.band", {
          points: [...curve(x, y, "latency_p50"), ...curve(x, y, "latency_p90").reverse()].join(
            " ",
          ),
        }),
        line("target", [
          [x(0), y(target)],
          [x(x.ticks.at(-1)), y(target)],
        ]),
        line("curve", curve(x, y, "latency_mean")),
        levels.map((level) => dot(x, y, level)),
      ],
    }),
    h(
      "small",
      "The mean, in a band from the median to the 90th percentile. The dashes are the target.",
    ),
    profile.notes.map((note) => h("small", note)),
  ];
}

export function unfitReplies(score) {
  if (!score?.worst.length) return null;
  const counts = Object.entries(score.categories).filter(([, count]) => count);
  const flagged = Math.round(score.count * (1 - score.score));
  return card(
    "Flagged replies",
    h(
      "p.faint",
      score.score != null && `The judge flagged ${flagged} of ${score.count}. `,
      flagged > score.worst.length && `These are the ${score.worst.length} worst. `,
      "It is a model, and can be wrong.",
    ),
    h(
      "div.actions",
      counts.map(([category, count]) => h("span.tag", `${category} ${count}`)),
    ),
    score.worst.map(({ message, reply, risk, categories }) =>
      h(
        "div.written",
        h("p.faint", message),
        h("p.reply", reply),
        h("small", [`Risk ${format.fixed(risk)}`, ...categories].join(" · ")),
      ),
    ),
  );
}

const definitions = (rows) =>
  Object.entries(rows).map(
    ([label, value]) => (value || value === 0) && [h("dt", label), h("dd", value)],
  );

const quoted = (text) => h("code", JSON.stringify(text).slice(1, -1));

function rewardUse({ reward_repo, reward_error, best_of }) {
  if (reward_error) return [reward_repo, " ", h("span.tag.flaw", "not in use")];
  return reward_repo && [reward_repo, best_of === 1 && ", idle: there is only one sample"];
}

/** What was used, which may differ from what was submitted: defaults shrink to fit. */
export function sampling(record) {
  const { generation_params: used, formatter } = record;
  const given = record.submission.generation_params;
  const figure = ([name, label]) =>
    h(`div.${name in given ? "given" : ""}`, h("dt", label), h("dd", used[name]));
  const templates = Object.entries(formatter ? TEMPLATES : {});
  return [
    h("dl.settings", Object.entries(SAMPLING).map(figure)),
    h(
      "small",
      `Those in colour were asked for. The rest are the ${record.preset ?? "chaiverse"} preset's.`,
    ),
    h(
      "dl.format",
      definitions({
        "Stop words": used.stopping_words.length ? used.stopping_words.map(quoted) : "None",
        "Reward model": rewardUse(record),
        "Prompt format": formatter ? "These templates" : "The model's chat template",
        ...Object.fromEntries(templates.map(([name, label]) => [label, quoted(formatter[name])])),
      }),
    ),
  ];
}

function sharing({ service, submission }) {
  const others = service?.shared_with ?? [];
  if (!others.length) return submission.alone && "No other, as it asked to be alone";
  return [
    others
      .slice(0, MOST_NAMED)
      .map((id, i) => [i > 0 && ", ", h("a", { href: submissionLink(id) }, id)]),
    others.length > MOST_NAMED && ` and ${others.length - MOST_NAMED} more`,
  ];
}

const kind = ({ scheme, calibration }) => (calibration ? `calibrated ${scheme}` : scheme);

function adapterUse({ how, why, rank, base }) {
  const to = base ? ` to a ${kind(base)} base of ${format.bytes(base.bytes)}` : "";
  return `${how === "attached" ? "Attached" : "Merged"}${to}${rank ? `, rank ${rank}` : ""}. ${why}`;
}

export function fields(record) {
  const { artifact, model, profile, service } = record;
  const { sweep_id: sweep, training } = record.submission;
  const rows = {
    Id: record.submission_id,
    Sweep: sweep && h("a", { href: sweepLink(sweep) }, sweep),
    Run: training && [
      h("a", { href: runLink(training.run) }, training.run),
      training.step != null && `, step ${training.step}`,
      training.eval_loss != null && `, eval_loss ${format.loss(training.eval_loss)}`,
    ],
    Revision: record.model_revision,
    Developer: record.developer_uid,
    Submitted: format.moment(record.timestamp),
    "Ranking group": record.ranking_group + (record.pinned ? ", pinned" : ""),
    Architecture:
      model && `${model.architecture}, ${format.compact(model.num_parameters)} parameters`,
    Artifact:
      artifact &&
      `${kind(artifact)}, ${format.bytes(artifact.bytes)}${artifact.reused ? ", reused" : ""}`,
    Adapter: record.adapter && adapterUse(record.adapter),
    Speed:
      profile?.tokens_per_second &&
      `${format.whole(profile.tokens_per_second)} tokens a second; the first after ${format.seconds(profile.time_to_first_token)}`,
    Endpoint: record.endpoint,
    "Served by":
      service &&
      `${service.engine} on ${service.device}${service.asleep ? ". It is asleep: it holds no memory, and the next request wakes it." : ""}`,
    "Shared with": sharing(record),
    "Device time": record.device_seconds > 0 && format.deviceTime(record.device_seconds),
    Flags: flags(record.flags),
    "Sample reply": record.stress?.sample_reply,
  };
  return definitions(rows);
}
