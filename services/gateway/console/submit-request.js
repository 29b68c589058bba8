// Reads the submit form, and makes of it a submission or a sweep.

import { SAMPLING, TEMPLATES } from "./wording.js";

const TEXTS = [
  ...["model_repo", "model_name", "revision", "scheme", "adapter", "base_model", "preset"],
  ...["ranking_group", "reward_repo", "hf_auth_token"],
];
const WHOLE = ["top_k", "best_of", "max_input_tokens", "max_output_tokens"];

// A line break at the end of a box cannot be seen, so it is shown as \n. Either way is read.
export const escaped = (text) => text.replaceAll("\\", "\\\\").replaceAll("\n", "\\n");
const unescaped = (text) =>
  text.replace(/\\([n\\])/g, (_, letter) => (letter === "n" ? "\n" : "\\"));

/** Spaces part the values. A comma is a decimal one, or in a whole number marks the thousands. */
export function numbersIn({ name, value }) {
  const isWhole = WHOLE.includes(name);
  const shape = isWhole ? /^-?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)$/ : /^-?\d*[.,]?\d+(e-?\d+)?$/;
  return (value.match(/[^\s;]+/g) ?? []).map((typed) => {
    const text = typed.replace(/,$/, "");
    if (shape.test(text)) return Number(text.replaceAll(",", isWhole ? "" : "."));
    const kind = isWhole ? "a whole number" : "a number";
    throw new Error(
      `${name} takes ${kind}, not ${typed}. To try several, put spaces between them.`,
    );
  });
}

/** What a resubmission starts from. It is its submitter's own, and belongs to no sweep. */
export function startingPoint({ submission_id: id, submission: earlier }, me) {
  const { submission_id, developer_uid, sweep_id, ...fields } = earlier;
  if (sweep_id && fields.model_name) {
    const stem = fields.model_name.replace(/ \[(?:[a-z_.]+=.*|\d+ of \d+)\]$/, "");
    fields.model_name = fields.model_repo.split(/[/:@]/).includes(stem) ? undefined : stem;
  }
  if (fields.calibration_data && developer_uid && developer_uid !== me.name) {
    fields.calibration_data = undefined; // it is kept for its developer alone
    fields.calibrate ??= true;
  }
  return { ...fields, resubmits: fields.model_repo.startsWith("/") ? id : undefined };
}

/** The route and the body. `calibrated` is how that box began. */
export function request({ elements }, earlier, calibrated) {
  const each = (names, read) => Object.fromEntries(names.map((n) => [n, read(elements[n])]));
  const numbers = Object.entries(each(Object.keys(SAMPLING), numbersIn));
  const swept = numbers.filter(([, values]) => values.length > 1);
  const single = numbers.filter(([, values]) => values.length === 1);
  const words = elements.stopping_words;
  const isOther = elements.model_repo.value.trim() !== earlier.model_repo;
  const body = {
    ...earlier,
    ...(isOther && { training: undefined, stamp: undefined, resubmits: undefined }),
    ...each(TEXTS, ({ value }) => value.trim() || undefined),
    alone: elements.alone.checked,
    // Untouched, it asks for nothing new: a default leaves fp8 plain, where a request is refused.
    calibrate: elements.calibrate.checked === calibrated ? earlier.calibrate : !calibrated,
    generation_params: {
      ...Object.fromEntries(single.map(([name, [value]]) => [name, value])),
      stopping_words:
        words.value === words.defaultValue
          ? earlier.generation_params?.stopping_words
          : words.value.split("\n").filter(Boolean).map(unescaped),
    },
    formatter: elements.own_formatter.checked
      ? {
          ...each(Object.keys(TEMPLATES), ({ value }) => unescaped(value)),
          truncate_by_message: elements.truncate.checked,
        }
      : null,
  };
  if (!swept.length) return ["/models/submit", body];
  return ["/sweeps", { ...body, sweep: Object.fromEntries(swept) }];
}
