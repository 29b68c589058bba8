// Scales and axes, drawn at the width that the chart really has so that its text keeps its size.

import { fill, h, svg } from "./dom.js";

const MARGIN = { top: 16, right: 18, bottom: 42, left: 54 };

/** Round ticks that cover the values, and the place of a value between `from` and `to`. */
export function scale(values, from, to, count = 5) {
  const low = Math.min(...values);
  const high = Math.max(...values, low + 1e-3);
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  const ticks = Array.from(
    { length: last - first + 1 },
    (_, i) => +((first + i) * step).toPrecision(12),
  );
  return Object.assign((value) => from + ((value / step - first) / (last - first)) * (to - from), {
    ticks,
  });
}

export const line = (kind, points) => svg(`polyline.${kind}`, { points: points.join(" ") });

/**
 * `marks(x, y)` gives what stands on the axes. `across` and `up` are each `{label, values}`.
 * `across.whole` keeps its ticks to whole numbers, and `up.write` words a tick.
 */
export function chart({ description, height, across, up, marks }) {
  const frame = h("div.chart", { style: { height: `${height}px` } });
  new ResizeObserver(
    ([
      {
        contentRect: { width },
      },
    ]) => width && fill(frame, draw(width)),
  ).observe(frame);

  function draw(width) {
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const most = across.whole ? Math.max(...across.values) - Math.min(...across.values) : Infinity;
    const x = scale(across.values, MARGIN.left, right, Math.min(most, Math.max(3, width / 80)));
    const y = scale(up.values, bottom, MARGIN.top, height / 50);
    const middle = (MARGIN.top + bottom) / 2;
    return svg(
      "svg",
      { width, height, role: "img", "aria-label": description },
      y.ticks.map((tick) => [
        line("grid", [
          [MARGIN.left, y(tick)],
          [right, y(tick)],
        ]),
        svg("text.end", { x: MARGIN.left - 8, y: y(tick) + 4 }, up.write?.(tick) ?? tick),
      ]),
      x.ticks.map((tick) => svg("text", { x: x(tick), y: bottom + 18 }, tick)),
      svg("text.axis", { x: (MARGIN.left + right) / 2, y: height - 4 }, across.label),
      svg("text.axis", { transform: `translate(10 ${middle}) rotate(-90)` }, up.label),
      marks(x, y),
    );
  }
  return frame;
}
