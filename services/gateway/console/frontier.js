// The plot of rating against throughput, with a line through the models that none beats in both.

import { chart, line } from "./charts.js";
import { h, svg } from "./dom.js";
import * as format from "./format.js";
import { card } from "./parts.js";

const TITLE = "Rating against speed";
const MOST_POINTS = 40;

export const throughput = (row) => row.throughput_at_slo ?? row.throughput_3p7s;

/** `ranked` has the best first. Without a throughput there is nothing to plot. */
export function frontier(ranked) {
  const points = ranked.filter((row) => throughput(row) != null).slice(0, MOST_POINTS);
  if (!points.length) return null;
  const unbeaten = points.filter((row, i) =>
    points.slice(0, i).every((better) => throughput(better) < throughput(row)),
  );
  const mark = (x, y, row) => {
    const [across, up] = [x(throughput(row)), y(row.steady_rating)];
    const figures = `${format.rating(row.steady_rating)} at ${format.fixed(throughput(row))} req/s`;
    return svg(
      `g.point.${unbeaten.includes(row) ? "unbeaten" : ""}`,
      svg("title", [row.model_name, row.differs, figures].filter(Boolean).join(" · ")),
      line(
        "whisker",
        row.steady_interval.map((end) => [across, y(end)]),
      ),
      svg("circle", { cx: across, cy: up, r: 10 }),
      svg("text", { x: across, y: up + 4 }, row.rank),
    );
  };
  return card(
    TITLE,
    chart({
      description: TITLE,
      height: 320,
      across: {
        label: "Requests a second",
        values: [0, ...points.map(throughput)],
      },
      up: { label: "Rating", values: points.flatMap((row) => row.steady_interval) },
      marks: (x, y) => [
        line(
          "frontier",
          unbeaten.map((row) => [x(throughput(row)), y(row.steady_rating)]),
        ),
        points.map((row) => mark(x, y, row)).reverse(),
      ],
    }),
    h("small", "Numbers are ranks. No model is both better and faster than one on the line."),
  );
}
