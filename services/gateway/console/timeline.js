// The chart of a submission's stages.

import { h } from "./dom.js";
import * as format from "./format.js";
import { inScreenWords } from "./wording.js";

export const ENDED = ["done", "failed", "cancelled"];

const amount = ({ doing, done, total, unit }) =>
  doing && unit !== "bytes"
    ? `${format.whole(done)} of ${format.whole(total)} ${unit}`
    : `${format.percent(done / total)} of ${format.compact(total)} ${unit}`;

/** When a stage worked, and when it waited or rested before another attempt. In seconds. */
function spans(run, now) {
  const seconds = (time) => Date.parse(time) / 1000;
  const start = seconds(run.start);
  const worked = (run.seconds ?? 0) + Math.max(0, now - seconds(run.running_since) || 0);
  const [stopped, resumed] = run.paused?.map(seconds) ?? [start, start];
  const end = Math.max(resumed, resumed + worked - (stopped - start));
  const all = [
    ["work", start, stopped],
    ["wait", stopped, resumed],
    ["work", resumed, end],
  ];
  if (run.state === "waiting" || run.state === "retrying") all.push(["wait", end, now]);
  return all.filter(([, from, to], i) => to > from || i === 2);
}

/** `progress` holds the latest report of each stage, and `now` is in milliseconds. */
export function timeline(runs, progress, now) {
  // A wake may come days later, and beside it every other bar would shrink to a dot.
  const isWake = (run) => run.name === "wake";
  const stages = runs.filter((run) => !isWake(run) || !["done", "cancelled"].includes(run.state));
  const spansOf = (run) => (run.start ? spans(run, now / 1000) : []);
  const total = (run, wanted) =>
    spansOf(run).reduce((sum, [kind, from, to]) => sum + (kind === wanted ? to - from : 0), 0);
  const times = stages.flatMap((run) => (isWake(run) ? [] : spansOf(run).flatMap(([, ...t]) => t)));
  const first = Math.min(...times);
  const share = (seconds) => `${(seconds / (Math.max(...times) - first || 1)) * 98}%`;
  const bar = ([kind, from, to]) =>
    h(`i.${kind}`, { style: { left: share(from - first), width: share(to - from) } });

  function note(run) {
    const report = run.state === "running" && progress[run.name];
    const notes = [
      !["done", "running"].includes(run.state) && run.state,
      report?.doing,
      report?.total && amount(report),
      report?.seconds_left > 0 && `about ${format.roughly(report.seconds_left)} left`,
      run.attempts > 1 && `attempt ${run.attempts}`,
      total(run, "wait") >= 1 && `waited ${format.seconds(total(run, "wait"))}`,
      run.note && inScreenWords(run.note),
    ];
    return notes.filter(Boolean).join(" · ");
  }

  return stages.map((run) =>
    h(
      `li.${run.state}`,
      h("span.stage", run.label),
      h("div.lane", !isWake(run) && spansOf(run).map(bar)),
      h("span.figure", run.start ? format.seconds(total(run, "work")) : ""),
      h("small", note(run)),
    ),
  );
}
