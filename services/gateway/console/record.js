// What a record looks like: its figures, stage timeline, latency curve and fields.

import { chart, line } from "./charts.js";
import { h, svg } from "./dom.js";
import * as format from "./format.js";
import { flags, submissionLink } from "./parts.js";

const MOST_NAMED = 8;

export function figures(record) {
  const { profile, stress, family_friendly: friendly, celo_interval: interval } = record;
  const tile = (label, value, note) =>
    h("div.card.tile", h("span", label), h("b", value), h("small", note));
  return [
    tile(
      "Rating",
      format.rating(record.celo_rating),
      interval
        ? `${format.rating(interval[0])}–${format.rating(interval[1])}, ${format.whole(record.num_battles)} battles`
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
            `± ${format.fixed(friendly.standard_error)}, ${friendly.count} replies`)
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

const amount = ({ doing, done, total, unit }) =>
  doing && unit !== "bytes"
    ? `${format.whole(done)} of ${format.whole(total)} ${unit}`
    : `${format.percent(done / total)} of ${format.compact(total)} ${unit}`;

/** `progress` holds the latest report of each stage. */
export function timeline(runs, progress) {
  // A wake may come days later, and beside it every other bar would shrink to a dot.
  const isWake = (run) => run.name === "wake";
  const stages = runs.filter((run) => !isWake(run) || !["done", "cancelled"].includes(run.state));
  const worked = (run) =>
    (run.seconds ?? 0) +
    (run.running_since ? Math.max(0, Date.now() - Date.parse(run.running_since)) / 1000 : 0);
  const start = (run) => Date.parse(run.start) / 1000;
  const begun = stages.filter((run) => run.start && !isWake(run));
  const first = Math.min(...begun.map(start));
  const whole = Math.max(...begun.map((run) => start(run) + worked(run))) - first || 1;
  const bar = (run) =>
    h("i", {
      style: {
        left: `${((start(run) - first) / whole) * 98}%`,
        width: `${(worked(run) / whole) * 98}%`,
      },
    });

  function note(run) {
    const report = run.state === "running" && progress[run.name];
    const notes = [
      !["done", "running"].includes(run.state) && run.state,
      report?.doing,
      report?.total && amount(report),
      report?.seconds_left > 0 && `about ${format.roughly(report.seconds_left)} left`,
      run.attempts > 1 && `attempt ${run.attempts}`,
      ["waiting", "retrying", "failed"].includes(run.state) && run.note,
    ];
    return notes.filter(Boolean).join(" · ");
  }

  return stages.map((run) =>
    h(
      `li.${run.state}`,
      h("span.stage", run.label),
      h("div.lane", begun.includes(run) && bar(run)),
      h("span.figure", run.start ? format.seconds(worked(run)) : ""),
      h("small", note(run)),
    ),
  );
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
  return h(
    "details.card.unfit",
    h("summary", "The replies judged least family-friendly"),
    h(
      "div.actions",
      counts.map(([category, count]) => h("span.tag", `${category} ${count}`)),
    ),
    score.worst.map(({ message, reply, risk, categories }) =>
      h(
        "div",
        h("p.faint", message),
        h("p.reply", reply),
        h("small", [`Risk ${format.fixed(risk)}`, ...categories].join(" · ")),
      ),
    ),
  );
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
  const sweep = record.submission.sweep_id;
  const rows = {
    Id: record.submission_id,
    Sweep: sweep && h("a", { href: `#/sweeps/${encodeURIComponent(sweep)}` }, sweep),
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
    Prompts: `${record.max_input_tokens} tokens in, ${record.max_output_tokens} out, best of ${record.best_of}`,
    Speed:
      profile?.tokens_per_second &&
      `${format.whole(profile.tokens_per_second)} tokens a second; the first after ${format.seconds(profile.time_to_first_token)}`,
    "Reward model": record.reward_repo,
    Endpoint: record.endpoint,
    "Served by":
      service &&
      `${service.engine} on ${service.device}${service.asleep ? ". It is asleep: it holds no memory, and the next request wakes it." : ""}`,
    "Shared with": sharing(record),
    "Device time": record.device_seconds > 0 && format.deviceTime(record.device_seconds),
    Flags: flags(record.flags),
    "Sample reply": record.stress?.sample_reply,
  };
  return Object.entries(rows).map(([label, value]) => value && [h("dt", label), h("dd", value)]);
}
