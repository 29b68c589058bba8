// Loss and win rate with their intervals: by step where there are steps, and else by candidate.

import { chart, line, scale } from "./charts.js";
import { h, svg } from "./dom.js";
import * as format from "./format.js";
import { card } from "./parts.js";

const HUES = 6;
const MOST_LEVELS = 3; // candidates without a step, each a line across the plot
const DODGE = 7; // pixels between points that share a step
const LABEL_WIDTH = 44;

const pointsOf = (rows, name, interval) =>
  rows
    .filter((row) => row[name] != null)
    .map((row) => ({ row, value: row[name], ends: row[interval] ?? [row[name], row[name]] }));

/** Marks the losses that are so far above the rest that they would flatten them. */
function setAsideOutliers(points) {
  const [best, ...rest] = points.toSorted((a, b) => a.value - b.value);
  let [low, high] = best.ends;
  for (const [i, point] of rest.entries()) {
    const reach = Math.max(best.value / 4, point.row.flags.length ? 0 : 5 * (high - low));
    point.off = i > 0 && point.value > best.value + reach;
    if (!point.off) [low, high] = [Math.min(low, point.ends[0]), Math.max(high, point.ends[1])];
  }
}

const covered = ({ points, mark }) => [
  mark,
  ...points.flatMap(({ off, ends }) => (off ? [] : ends)),
];

const describe = ({ row, value, ends }, write) =>
  `${row.label}: ${write(value)} ${format.interval(ends, write)}`.trim();

const seriesOf = (row) => (row.step == null ? row.label : (row.run ?? "Checkpoints"));

function byStep(measure, { rows, winner }) {
  const { points, write } = measure;
  const names = [...new Set(rows.map(seriesOf))];
  const hue = (row) => `hue-${names.indexOf(seriesOf(row)) % HUES}`;
  const stepped = points.filter(({ row }) => row.step != null);
  const levels = points.filter(({ row }) => row.step == null);
  const runs = [...Map.groupBy(stepped, ({ row }) => seriesOf(row)).values()];
  const steps = Map.groupBy(runs.flat(), ({ row }) => row.step);

  function marks(x, y) {
    const [left, right, top] = [x(x.ticks[0]), x(x.ticks.at(-1)), y(y.ticks.at(-1))];
    const across = (kind, height) =>
      line(
        kind,
        [left, right].map((end) => [end, height]),
      );
    const dodge = Math.min(DODGE, (right - left) / stepped.length / 2);
    function place(point) {
      const sharing = steps.get(point.row.step);
      const shift = (sharing.indexOf(point) - (sharing.length - 1) / 2) * dodge;
      return [x(point.row.step) + shift, point.off ? top - 8 : y(point.value)];
    }
    let labelled = -Infinity;
    function dot(point) {
      const [cx, cy] = place(point);
      const hasRoom = point.off && cx - labelled > LABEL_WIDTH;
      if (hasRoom) labelled = cx;
      const won = point.row.submission_id === winner;
      return svg(
        `g.candidate.${hue(point.row)}.${point.row.flags.length ? "flagged" : ""}`,
        svg("title", describe(point, write)),
        point.off
          ? svg("path.off", { d: `M${cx} ${cy - 5}l5 9h-10z` })
          : [
              line(
                "whisker",
                point.ends.map((end) => [cx, y(end)]),
              ),
              won && svg("circle.halo", { cx, cy, r: 10 }),
              svg("circle", { cx, cy, r: 4 }),
            ],
        hasRoom && svg("text", { x: cx, y: cy - 9 }, point.value.toPrecision(3)),
      );
    }
    const level = (point) => {
      const [low, high] = point.ends.map((end) => y(end));
      return svg(
        `g.stepless.${hue(point.row)}`,
        svg("title", describe(point, write)),
        svg("rect", { x: left, y: high, width: right - left, height: low - high }),
        across("dashed", y(point.value)),
      );
    };
    const leftToRight = (some) => some.toSorted((a, b) => place(a)[0] - place(b)[0]);
    return [
      across("mark", y(measure.mark)),
      levels.filter(({ off }) => !off).map(level),
      runs.map((run) => line(`run.${hue(run[0].row)}`, leftToRight(run).map(place))),
      leftToRight(stepped).map(dot),
    ];
  }

  const entry = ({ row, off, value }) =>
    h(
      `li.${hue(row)}.${row.step == null ? "stepless" : ""}`,
      seriesOf(row),
      row.step == null && off && ` (${write(value)}, off the scale)`,
    );
  return card(
    `${measure.title} by step`,
    chart({
      description: `${measure.title} by step. The table has its figures.`,
      height: 320,
      across: { label: "Step", values: [...steps.keys()], whole: true },
      up: { label: measure.axis, values: covered(measure), write: measure.tick },
      marks,
    }),
    h("ul.legend", [...runs.map(([first]) => first), ...levels].map(entry)),
    caption(measure),
  );
}

function byCandidate(measure) {
  const { points, write, tick = String } = measure;
  const x = scale(covered(measure), 0, 100, 4);
  const at = (value) => ({ left: `${x(value)}%` });
  const shown = (point) => [
    h("span.label", { title: point.row.label }, point.row.label),
    h(
      `div.strip.${point.row.flags.length ? "flagged" : ""}`,
      { role: "img", "aria-label": describe(point, write), title: describe(point, write) },
      h("i.mark", { style: at(measure.mark) }),
      point.off
        ? h("span.off", `${write(point.value)} ▶`)
        : [
            h("i.span", { style: { ...at(point.ends[0]), right: `${100 - x(point.ends[1])}%` } }),
            h("i.dot", { style: at(point.value) }),
          ],
    ),
  ];
  return card(
    `${measure.title} by candidate`,
    h(
      "div.forest",
      points.map(shown),
      h(
        "div.ticks",
        { "aria-hidden": "true" },
        x.ticks.map((value) => h("span", { style: at(value) }, tick(value))),
      ),
      h("small.axis", measure.axis),
    ),
    caption(measure),
  );
}

const caption = ({ points, reading }) =>
  h(
    "small",
    reading,
    points.some(({ row, off }) => row.flags.length && !off) && " A hollow point is flagged.",
    points.some(({ off }) => off) && " A triangle is off the scale.",
  );

function plot(measure, comparison) {
  const steps = measure.points.map(({ row }) => row.step).filter((step) => step != null);
  const hasSteps = new Set(steps).size > 1 && measure.points.length - steps.length <= MOST_LEVELS;
  return (hasSteps ? byStep : byCandidate)(measure, comparison);
}

export function plots(comparison) {
  const losses = pointsOf(comparison.rows, "loss", "loss_interval");
  if (losses.length) setAsideOutliers(losses);
  const sound = losses.filter(({ row }) => !row.flags.length);
  const measures = [
    {
      title: "Loss",
      axis: comparison.loss_unit ?? "Loss",
      points: losses,
      write: format.loss,
      mark: Math.min(...(sound.length ? sound : losses).map(({ value }) => value)),
      reading: "Lower is better. The dotted line is the best loss.",
    },
    {
      title: "Win rate",
      axis: "Win rate",
      points: pointsOf(comparison.rows, "win_rate", "win_interval"),
      write: format.percent,
      tick: (value) => `${+(value * 100).toPrecision(3)}%`,
      mark: 0.5,
      reading: "Higher is better. The dotted line is 50%.",
    },
  ].filter(({ points }) => points.length > 1);
  return (
    measures.length > 0 &&
    h(
      "div.plots",
      measures.map((measure) => plot(measure, comparison)),
    )
  );
}
