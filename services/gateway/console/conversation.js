// What the chat and the battle page share: the messages and the box to write in.

import { fill, h, hasKeyboard, icon } from "./dom.js";
import { problem } from "./parts.js";

export const typing = () =>
  h("span.typing", { role: "status", "aria-label": "Writing" }, h("i"), h("i"), h("i"));

export const labelOf = ({ model_name, differs, restoring }) =>
  [model_name, differs && `(${differs})`, restoring && "– being restored"]
    .filter(Boolean)
    .join(" ");

/** Tells people, before they write, if the operator keeps `what` to train on. */
export const keeping = (me, what) =>
  me.keeps_text &&
  h("p.notice", { role: "note" }, `${what} is kept here, and may be used to train models.`);

/** `answer(conversation, place)` puts the reply into the element `place`, and returns its text. */
export function conversation(answer, welcome, persona) {
  const history = [];
  const turns = h("div.turns", { role: "log" });
  const box = h("textarea", {
    rows: 1,
    "aria-label": "Message",
    placeholder: "Write a message",
    onkeydown,
  });
  const send = h("button.primary.round", { "aria-label": "Send" }, icon("send"));
  const form = h("form.composer", { onsubmit }, box, send);
  let failed;

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    turns.querySelector(".ballot")?.animate({ scale: [1, 1.04, 1] }, 250);
    form.requestSubmit();
  }

  function onsubmit(event) {
    event.preventDefault();
    const message = box.value.trim();
    if (!message || send.disabled) return;
    box.value = "";
    ask(message);
  }

  async function ask(message) {
    failed?.remove();
    const place = h("div");
    const turn = h("div.turn", h("p.bubble.mine", message), place);
    const { name, memory } = persona.read();
    const [bot_name, mine] = [name.trim() || "Bot", { sender: "user", message }];
    turns.append(turn);
    if (hasKeyboard()) box.focus({ preventScroll: true });
    send.disabled = true;
    try {
      const answered = answer({ memory, bot_name, chat_history: [...history, mine] }, place);
      turn.scrollIntoView({ block: "nearest" });
      history.push(mine, { sender: bot_name, message: await answered });
    } catch (error) {
      failed = turn;
      const again = h("button", { onclick: () => ask(message) }, "Try again");
      fill(place, problem(error.message), again);
    }
    send.disabled = false;
    if (hasKeyboard() && document.activeElement === document.body)
      box.focus({ preventScroll: true });
    turn.scrollIntoView({ block: "nearest" });
  }

  return h("div.conversation", turns, h("p.welcome", welcome), form);
}
