// Figures as people read them. What was not measured is a dash, never 0.

const measured =
  (format) =>
  (value, ...more) =>
    value == null ? "–" : format(value, ...more);
const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

export const whole = measured((value) => Math.round(value).toLocaleString("en"));
export const rating = measured((value) => String(Math.round(value)));
export const fixed = measured((value) => value.toFixed(2));
export const percent = measured((value) => `${Math.round(value * 100)}%`);
export const loss = measured((value) => value.toFixed(3));
export const points = measured((value) => {
  const signed = (value * 100).toLocaleString("en", {
    signDisplay: "exceptZero",
    maximumFractionDigits: 0,
  });
  return `${signed} pts`;
});
/** Nothing, where there is none or it has no width. */
export const interval = (ends, write) =>
  ends && ends[0] !== ends[1] ? ends.map((end) => write(end)).join("–") : "";
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const compact = measured((value) =>
  value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }),
);
export const bytes = measured((value) =>
  value < 1e9 ? `${digits(value / 1e6, 3)} MB` : `${digits(value / 1e9, 3)} GB`,
);
export const seconds = measured((value) => {
  if (value < 60) return `${value.toFixed(value < 1 ? 2 : 1)} s`;
  const all = Math.round(value);
  return `${Math.floor(all / 60)} min ${all % 60} s`;
});
export const roughly = measured((value) =>
  value < 90 ? `${whole(value)} s` : `${whole(value / 60)} min`,
);
export const deviceTime = measured((value) => {
  const minutes = Math.round(value / 60);
  return minutes < 60 ? roughly(value) : `${whole(Math.floor(minutes / 60))} h ${minutes % 60} min`;
});
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
export const moment = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
