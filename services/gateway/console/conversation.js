// What the chat and the battle page share: the persona, the messages and the box to write in.

import { h, icon } from "./dom.js";
import { attempt, field } from "./parts.js";

export const typing = () =>
  h("span.typing", { role: "status", "aria-label": "Writing" }, h("i"), h("i"), h("i"));

export const labelOf = (model) =>
  model.model_name === model.id ? model.id : `${model.model_name} (${model.id})`;

/** Tells people, before they write, if the operator keeps `what` to train on. */
export const keeping = (me, what) =>
  me.keeps_text &&
  h("p.notice", { role: "note" }, `${what} is kept here, and may be used to train models.`);

/** `answer(conversation, turn)` puts the reply into the element `turn`. If it fails, the turn is undone. */
export function conversation(answer, welcome, ...moreFields) {
  const history = [];
  const memory = h("textarea", {
    rows: 3,
    placeholder: "You are a lighthouse keeper who loves riddles.",
  });
  const name = h("input", { placeholder: "Bot" });
  const turns = h("div.turns", { role: "log" });
  const outlet = h("div");
  const box = h("textarea", {
    rows: 1,
    "aria-label": "Message",
    placeholder: "Write a message",
    onkeydown,
  });
  const send = h("button.primary.round", { "aria-label": "Send" }, icon("send"));
  const form = h("form.composer", { onsubmit }, box, send);

  const botName = () => name.value.trim() || "Bot";
  const snapshot = () => ({
    memory: memory.value,
    bot_name: botName(),
    chat_history: [...history],
  });

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  }

  async function onsubmit(event) {
    event.preventDefault();
    const message = box.value.trim();
    if (!message || send.disabled) return;
    const turn = h("div.turn", h("p.bubble.mine", message));
    history.push({ sender: "user", message });
    turns.append(turn);
    box.value = "";
    const done = await attempt(outlet, [send], async () => {
      const answered = answer(snapshot(), turn);
      turn.scrollIntoView({ block: "nearest" });
      history.push({ sender: botName(), message: await answered });
    });
    if (!done) {
      history.pop();
      turn.remove();
      box.value ||= message;
    }
    box.focus({ preventScroll: true });
    turn.scrollIntoView({ block: "nearest" });
  }

  const persona = h(
    "details.persona",
    h("summary", "Persona"),
    h(
      "div.fields",
      field("Name", name),
      field("Memory", memory, "The system message."),
      moreFields,
    ),
  );
  return h("div.conversation", persona, turns, h("p.welcome", welcome), outlet, form);
}
