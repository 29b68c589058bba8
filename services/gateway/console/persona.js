// Who the bot is. It is kept in this browser, for chats and battles alike, until sign-out.

import { fill, h } from "./dom.js";
import { field } from "./parts.js";

const STORED = "modelyard.persona";

export const forgetPersona = () => localStorage.removeItem(STORED);

const stored = () => JSON.parse(localStorage.getItem(STORED)) ?? {};

/** With `takesMessages` it also has a field for OpenAI's messages. `read()` gives its fields. */
export function persona(takesMessages) {
  const controls = {
    name: h("input", { placeholder: "Bot" }),
    memory: h("textarea", {
      rows: 3,
      placeholder: "You are a lighthouse keeper who loves riddles.",
    }),
    ...(takesMessages && {
      earlier: h("textarea.code", {
        rows: 3,
        spellcheck: "false",
        placeholder: '[{"role": "system", "content": "Answer briefly."}]',
      }),
    }),
  };
  const read = () =>
    Object.fromEntries(Object.entries(controls).map(([name, { value }]) => [name, value]));
  const summary = h("summary");
  function show() {
    const { name, memory, earlier } = read();
    const gist = [name, memory, earlier && "earlier messages"].filter(Boolean).join(" · ");
    fill(summary, "Persona", gist && h("span.gist", `: ${gist}`));
  }
  function oninput() {
    localStorage.setItem(STORED, JSON.stringify({ ...stored(), ...read() }));
    show();
  }
  for (const [name, control] of Object.entries(controls)) control.value = stored()[name] ?? "";
  show();
  const fields = h(
    "div.fields",
    field("Name", controls.name),
    field("Memory", controls.memory, "The system message."),
    takesMessages &&
      field("Earlier messages", controls.earlier, "A JSON list of OpenAI's. Yours follow them."),
  );
  return { element: h("details.persona", { oninput }, summary, fields), read };
}
