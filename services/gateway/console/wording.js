// The console's names for a submission's fields, which also replace the API's in any message.

export const SAMPLING = {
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
export const TEMPLATES = {
  memory_template: "Memory",
  prompt_template: "Prompt",
  bot_template: "Bot's message",
  user_template: "User's message",
  response_template: "Response",
};
export const LABELS = {
  ...SAMPLING,
  ...TEMPLATES,
  model_repo: "Model",
  model_name: "Name",
  revision: "Revision",
  scheme: "Scheme",
  ranking_group: "Ranking group",
  hf_auth_token: "Hub token",
  stopping_words: "Stop words",
  reward_repo: "Reward model",
  base_model: "Base model",
  adapter: "LoRA adapter",
  calibrate: "Calibrate",
  messages: "Earlier messages",
};

const names = (compound) =>
  Object.keys(LABELS)
    .filter((name) => name.includes("_") === compound)
    .join("|");
const PARENT = String.raw`(?:generation_params|formatter)\.`;
// A name that is also a plain word counts only where the API puts one: first, or in a cure.
const BEFORE = String.raw`^|\. |${PARENT}|[Rr]esubmit with |Leave |turn `;
const FIELD = new RegExp(
  String.raw`(?<![\w/.'"=-])(?:${PARENT})?(${names(true)}|(?<=${BEFORE})(?:${names(false)}))` +
    String.raw`(?:\.\d[\w.]*)?(?![\w/=-])`,
  "g",
);
const PHRASES = [
  [/^Bad (body|query|sweep|submission): /, ""],
  [/ \(--[a-z-]+\)/g, ""],
  [/\bset HF_TOKEN to\b/g, "resubmit with “Hub token” set to"],
  [/\bHF_TOKEN or /g, ""],
  [/\bwith a formatter\b/g, "with your own templates"],
  [/\bthe formatter\b(?!\.\w)/g, "the prompt format"],
  [/^This needs .* key, not a (\w+)'s\.$/, "You are signed in as a $1, and this is not for $1s."],
];

const plainly = (message) =>
  PHRASES.reduce((text, [phrase, words]) => text.replace(phrase, words), message);

export const inScreenWords = (message) =>
  plainly(message).replace(FIELD, (_, name) => `“${LABELS[name]}”`);

/** The fields that a message speaks of. */
export const fieldsIn = (message) => [...plainly(message).matchAll(FIELD)].map(([, name]) => name);
