// The submit form. With an id it starts from that submission, to resubmit it with changes.

import { call, modelPath } from "./api.js";
import { fill, h } from "./dom.js";
import { attempt, field, heading, submissionLink, sweepLink } from "./parts.js";
import { escaped, numbersIn, request, startingPoint } from "./submit-request.js";
import { fieldsIn, LABELS, SAMPLING, TEMPLATES } from "./wording.js";

const CHOICES = {
  scheme: {
    "": "To suit the GPU",
    w8a8: "w8a8: 8-bit integers",
    fp8: "fp8: 8-bit floats",
    w4a16: "w4a16: 4-bit weights",
    none: "None: as it is",
  },
  preset: {
    chaiverse: "Chaiverse: one-line role-play",
    assistant: "Assistant: whole replies",
  },
  adapter: {
    auto: "Attach if it can, else merge",
    attach: "Attach to a shared base",
    merge: "Merge into weights of its own",
  },
};
const PRESET_STOPS = { chaiverse: ["\n"], assistant: [] };

/** Marks the fields that a refusal speaks of, and goes to the first. */
function pointAt(form, names) {
  for (const control of form.elements) control.ariaInvalid = names.includes(control.name) || null;
  const marked = form.querySelectorAll("[aria-invalid=true]");
  for (const control of marked) control.closest("details")?.setAttribute("open", "");
  marked[0]?.focus({ preventScroll: true });
}

function sweepSize({ elements }) {
  try {
    return Object.keys(SAMPLING).reduce(
      (n, name) => n * (numbersIn(elements[name]).length || 1),
      1,
    );
  } catch {
    return 1; // the mistake is named once the form is sent
  }
}

export default async function submit({ me, id, query, signal }) {
  const record = id && (await call(modelPath(id), { signal }));
  const earlier = record ? startingPoint(record, me) : {};
  const { schemas } = (await call("/openapi.json", { signal })).components;
  const params = earlier.generation_params ?? {};
  const calibrated = earlier.calibrate ?? (!!earlier.calibration_data || !!me.calibrates);
  const plain = { spellcheck: "false", autocapitalize: "off" };
  const text = (name, more, hint) =>
    field(LABELS[name], h("input", { name, value: earlier[name], ...plain, ...more }), hint);
  const choice = (name) =>
    h(
      "select",
      { name },
      Object.entries(CHOICES[name]).map(([value, label]) =>
        h("option", { value, selected: value === earlier[name] }, label),
      ),
    );
  const check = (name, checked, label) =>
    h("label.check", h("input", { type: "checkbox", name, checked: !!checked }), label);
  const section = (title, gist, open, ...content) =>
    h(
      "details",
      { open: !!open || query.has("open", title.toLowerCase()) },
      h("summary", h("span", title), h("span.gist", gist)),
      content,
    );

  const numbers = Object.keys(SAMPLING).map((name) =>
    text(name, { value: params[name], placeholder: record?.generation_params[name] ?? "default" }),
  );
  const templates = Object.entries(TEMPLATES).map(([name, label]) => {
    const template = earlier.formatter?.[name] ?? schemas.Formatter.properties[name].default;
    return field(label, h("textarea.code", { name, rows: 1, ...plain }, escaped(template)));
  });
  const words = h("textarea.code", {
    name: "stopping_words",
    rows: 2,
    placeholder: "None",
    ...plain,
  });
  const button = h("button.primary");
  const outlet = h("div");

  function oninput() {
    const stops = params.stopping_words ?? PRESET_STOPS[form.elements.preset.value];
    words.defaultValue = stops.map(escaped).join("\n"); // which shows until somebody edits it
    const size = sweepSize(form);
    fill(button, size > 1 ? `Submit a sweep of ${size}` : id ? "Resubmit" : "Submit");
  }

  function onsubmit(event) {
    event.preventDefault();
    attempt(outlet, [button], async () => {
      try {
        const [route, body] = request(form, earlier, calibrated);
        const made = await call(route, { body });
        location.hash = body.sweep ? sweepLink(made.sweep_id) : submissionLink(made.submission_id);
      } catch (error) {
        pointAt(form, fieldsIn(error.message));
        throw error;
      }
    });
  }

  const data = earlier.calibration_data
    ? " on the same data"
    : record?.submission.calibration_data && " without its developer's data";
  const form = h(
    "form.card.stack",
    { onsubmit, oninput, autocomplete: "off" },
    text(
      "model_repo",
      { required: true, autofocus: true, placeholder: "org/name" },
      "The Hugging Face id or URL of a model, or of a LoRA adapter.",
    ),
    h(
      "div.fields",
      text("model_name", { placeholder: "Its id" }),
      text("revision", { placeholder: "main" }),
      field("Preset", choice("preset")),
      text("hf_auth_token", {
        type: "password",
        autocomplete: "new-password",
        placeholder: "For a private repo. It is not kept.",
      }),
    ),
    section(
      "Sampling",
      "and sweeps",
      Object.keys(params).length || earlier.reward_repo,
      h("small", "For a sweep, give several values with spaces between them, as in 0.7 1.0."),
      h("div.fields.small", numbers),
      field(LABELS.stopping_words, words, "One a line. \\n stands for a line break."),
      text("reward_repo", { placeholder: "org/name" }, "Picks the best of the samples."),
    ),
    section(
      "Prompt format",
      "your own templates",
      earlier.formatter,
      check(
        "own_formatter",
        earlier.formatter,
        "Use my own templates, not the model's chat template",
      ),
      h(
        "div.stack.templates",
        templates,
        h("small", "A line break stays one, and so does \\n."),
        check(
          "truncate",
          earlier.formatter?.truncate_by_message,
          "Drop whole messages when the history is too long",
        ),
      ),
    ),
    section(
      "Serving",
      "scheme, adapter, group",
      earlier.alone || earlier.base_model || earlier.adapter || earlier.scheme || calibrated,
      h(
        "div.fields",
        field(LABELS.scheme, choice("scheme")),
        text("ranking_group", { placeholder: "single" }, "It battles only within its group."),
        field(LABELS.adapter, choice("adapter")),
        text(
          "base_model",
          { placeholder: "The one that the adapter names" },
          "If that one is gone, or already quantized.",
        ),
      ),
      h(
        "div.stack",
        check(
          "calibrate",
          calibrated,
          `Calibrate w4a16 or w8a8${data || ""}: slower to make, and closer to the original`,
        ),
        check("alone", earlier.alone, "Share no inference service with other submissions"),
      ),
    ),
    outlet,
    h("div.actions", button),
  );
  oninput();
  const whose = record?.developer_uid;
  const owner = whose && whose !== me.name && ` It will be yours, not ${whose}'s.`;
  const lead = id
    ? [`A new submission, starting from ${id}.`, owner]
    : "It is quantized, deployed and checked, and then joins the battles.";
  return h("div.narrow", heading(id ? "Resubmit" : "Submit a model", lead), form);
}
