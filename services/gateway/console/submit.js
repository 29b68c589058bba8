// The submit form. With an id it starts from that submission, to resubmit it with changes.

import { call, modelPath } from "./api.js";
import { h } from "./dom.js";
import { attempt, field, heading, options, submissionLink } from "./parts.js";

const NUMBERS = {
  temperature: "Temperature",
  top_p: "Top p",
  top_k: "Top k",
  min_p: "Min p",
  presence_penalty: "Presence penalty",
  frequency_penalty: "Frequency penalty",
  repetition_penalty: "Repetition penalty",
  best_of: "Best of",
  max_input_tokens: "Tokens in",
  max_output_tokens: "Tokens out",
};
const TEMPLATES = {
  memory_template: "Memory",
  prompt_template: "Prompt",
  bot_template: "Bot's message",
  user_template: "User's message",
  response_template: "Response",
};

// One-line inputs cannot hold a line break, so it is written as \n.
const escaped = (text) => text.replaceAll("\\", "\\\\").replaceAll("\n", "\\n");
const unescaped = (text) =>
  text.replace(/\\([n\\])/g, (_, letter) => (letter === "n" ? "\n" : "\\"));

/** A resubmission leaves its sweep, so its name loses the values that the sweep added. */
function outsideItsSweep(member) {
  if (!member.sweep_id || !member.model_name) return member;
  const stem = member.model_name.replace(/ \[(?:[a-z_.]+=.*|\d+ of \d+)\]$/, "");
  const isTheModels = member.model_repo.split(/[/:@]/).includes(stem);
  return { ...member, model_name: isTheModels ? undefined : stem };
}

function read(form, earlier, calibrated) {
  const { elements } = form;
  const each = (names, value) =>
    Object.fromEntries(names.map((name) => [name, value(elements[name].value)]));
  const texts = [
    "model_repo",
    "model_name",
    "revision",
    "scheme",
    "adapter",
    "base_model",
    "preset",
    "ranking_group",
    "reward_repo",
    "hf_auth_token",
  ];
  const words = elements.stopping_words.value.split("\n").filter(Boolean).map(unescaped);
  const stopsAtNothing = earlier.generation_params?.stopping_words?.length === 0;
  return {
    ...earlier,
    ...each(texts, (text) => text.trim() || undefined),
    submission_id: undefined,
    sweep_id: undefined,
    alone: elements.alone.checked,
    // Untouched, it asks for nothing new: a default leaves fp8 plain, where a request is refused.
    calibrate: elements.calibrate.checked === calibrated ? earlier.calibrate : !calibrated,
    generation_params: {
      ...each(Object.keys(NUMBERS), (text) => (text === "" ? undefined : Number(text))),
      stopping_words: words.length || stopsAtNothing ? words : undefined,
    },
    formatter: elements.own_formatter.checked
      ? {
          ...each(Object.keys(TEMPLATES), unescaped),
          truncate_by_message: elements.truncate.checked,
        }
      : null,
  };
}

export default async function submit({ me, id, signal }) {
  const earlier = id ? outsideItsSweep((await call(modelPath(id), { signal })).submission) : {};
  const { schemas } = (await call("/openapi.json", { signal })).components;
  const params = earlier.generation_params ?? {};
  const calibrated = earlier.calibrate ?? (!!earlier.calibration_data || !!me.calibrates);
  const text = (name, more) =>
    h("input", { name, value: earlier[name], spellcheck: "false", autocapitalize: "off", ...more });
  const check = (name, checked, label) =>
    h("label.check", h("input", { type: "checkbox", name, checked: !!checked }), label);
  const section = (title, open, ...content) =>
    h("details", { open: !!open }, h("summary", title), content);

  const scheme = h(
    "select",
    { name: "scheme" },
    h("option", { value: "" }, "To suit the GPU"),
    options(["w8a8", "fp8", "w4a16", "none"]),
  );
  scheme.value = earlier.scheme ?? "";
  const adapter = h("select", { name: "adapter" }, options(["auto", "merge", "attach"]));
  adapter.value = earlier.adapter ?? "auto";
  const preset = h("select", { name: "preset" }, options(["chaiverse", "assistant"]));
  preset.value = earlier.preset ?? "chaiverse";
  const numbers = Object.entries(NUMBERS).map(([name, label]) =>
    field(
      label,
      h("input", {
        name,
        type: "number",
        step: "any",
        value: params[name],
        placeholder: "default",
      }),
    ),
  );
  const templates = Object.entries(TEMPLATES).map(([name, label]) =>
    field(
      label,
      h("input.code", {
        name,
        value: escaped(earlier.formatter?.[name] ?? schemas.Formatter.properties[name].default),
      }),
    ),
  );
  const words = h(
    "textarea.code",
    { name: "stopping_words", rows: 2, placeholder: "\\n" },
    params.stopping_words?.map(escaped).join("\n") ?? "",
  );
  const button = h("button.primary", id ? "Resubmit" : "Submit");
  const outlet = h("div");

  function onsubmit(event) {
    event.preventDefault();
    attempt(outlet, [button], async () => {
      const body = read(event.target, earlier, calibrated);
      const record = await call("/models/submit", { body });
      location.hash = submissionLink(record.submission_id);
    });
  }

  const lead = id
    ? `A new submission, starting from ${id}.`
    : "It is quantized, deployed and checked, and then joins the battles.";
  return h(
    "div.narrow",
    heading(id ? "Resubmit" : "Submit a model", lead),
    h(
      "form.card.stack",
      { onsubmit, autocomplete: "off" },
      field(
        "Model",
        text("model_repo", { required: true, autofocus: true, placeholder: "org/name" }),
        "A Hugging Face id or URL.",
      ),
      h(
        "div.fields",
        field("Name", text("model_name", { placeholder: "Its id" })),
        field("Revision", text("revision", { placeholder: "main" })),
        field("Scheme", scheme),
        field("Ranking group", text("ranking_group", { placeholder: "single" })),
      ),
      check(
        "calibrate",
        calibrated,
        `Calibrate w4a16 or w8a8${earlier.calibration_data ? " on the same data" : ""}: slower to make, and closer to the original`,
      ),
      field(
        "Preset",
        preset,
        "Chaiverse gives one short line of role-play. Assistant gives whole replies.",
      ),
      field(
        "Hub token",
        text("hf_auth_token", { type: "password", autocomplete: "new-password" }),
        "For a private or gated repo. It is dropped after use.",
      ),
      section(
        "Sampling",
        Object.keys(params).length || earlier.reward_repo,
        h("div.fields.small", numbers),
        field("Stopping words", words, "One a line. Write \\n for a line break."),
        field(
          "Reward model",
          text("reward_repo", { placeholder: "org/name" }),
          "Picks the best of the samples.",
        ),
      ),
      section(
        "Prompt format",
        earlier.formatter,
        check(
          "own_formatter",
          earlier.formatter,
          "Use my own templates, not the model's chat template",
        ),
        h(
          "div.stack.templates",
          templates,
          check(
            "truncate",
            earlier.formatter?.truncate_by_message,
            "Drop whole messages when the history is too long",
          ),
        ),
      ),
      section(
        "Serving",
        earlier.alone || earlier.base_model || adapter.value !== "auto",
        field(
          "LoRA adapter",
          adapter,
          "Attach it to a shared base, or merge it into weights of its own. Auto attaches if it can.",
        ),
        field(
          "Base model",
          text("base_model", { placeholder: "The one that the adapter names" }),
          "For a LoRA that names a base which is gone, or already quantized.",
        ),
        check("alone", earlier.alone, "Share no inference service with other submissions"),
      ),
      outlet,
      h("div.actions", button),
    ),
  );
}
