// Chatting with one deployed model, and giving its replies a thumb.

import { call, modelPath } from "./api.js";
import { conversation, keeping, labelOf, typing } from "./conversation.js";
import { fill, h, icon } from "./dom.js";
import { attempt, empty, heading, problem, submitButton, worded } from "./parts.js";
import { persona } from "./persona.js";

const WELCOME = "It replies with its own prompt format and sampling, as it does in a battle.";

function footer(id, said, reply) {
  const outlet = h("div");
  const conversation_id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
  const chat_history = [
    ...said.chat_history,
    { sender: said.bot_name, message: reply.model_output },
  ];
  const thumb = (thumbs_up, label) =>
    h(
      `button.quiet.round.${thumbs_up ? "" : "down"}`,
      {
        "aria-label": label,
        "aria-pressed": "false",
        onclick: (event) => give(thumbs_up, event.currentTarget),
      },
      icon("thumb"),
    );
  const thumbs = [thumb(true, "Thumb up"), thumb(false, "Thumb down")];

  const give = (thumbs_up, pressed) =>
    attempt(outlet, [], async () => {
      const { notes = [] } = await call(`/feedback/${id}`, {
        body: { ...said, chat_history, thumbs_up, conversation_id },
      });
      for (const each of thumbs) each.ariaPressed = each === pressed;
      fill(
        outlet,
        notes.map((note) => h("small", note)),
      );
    });

  const folded = (title, text) =>
    text && h("details", h("summary", title), h("pre", { tabindex: 0 }, text));
  return [
    [...(reply.notes ?? []), reply.ranking_note].map(
      (note) => note && h("small.aside", worded(note)),
    ),
    h(
      "div.under",
      thumbs,
      folded("Prompt", reply.model_input),
      folded("Reasoning", reply.reasoning),
    ),
    outlet,
  ];
}

export default async function chat({ me, id, signal }) {
  const { models } = await call("/contenders", { signal });
  if (!models.length) {
    return [
      heading("Chat"),
      empty("No model is deployed", "There is nobody to talk to yet.", submitButton(me)),
    ];
  }
  const choice = h(
    "select",
    {
      "aria-label": "Model",
      onchange: () => history.replaceState(null, "", `#/chat/${choice.value}`),
    },
    models.map((model) =>
      h("option", { value: model.id, selected: model.id === id }, labelOf(model)),
    ),
  );

  async function answer(said, turn) {
    const at = choice.selectedIndex;
    const model = models[at];
    const asked = model.id;
    const bubble = h("p.bubble", typing());
    turn.append(bubble);
    const { asleep } = await call(`/v1${modelPath(asked)}`, { signal });
    if (asleep) bubble.append(h("small", " It is asleep and is being woken, which takes longer."));
    const reply = await call(`${modelPath(asked)}/chat`, { body: said, signal });
    const label = labelOf({ ...model, restoring: false });
    fill(choice.options[at], label);
    bubble.before(h("small.speaker", label));
    fill(bubble, reply.model_output);
    turn.append(h("div", footer(asked, said, reply)));
    return reply.model_output;
  }

  const [content, who] = [h("div"), persona(false)];
  const restart = () => fill(content, conversation(answer, WELCOME, who));
  restart();
  return h(
    "div.narrow.tall",
    heading("Chat", null, choice, h("button", { onclick: restart }, "New chat")),
    id && choice.value !== id && problem(`${id} is not deployed. Pick another model.`),
    keeping(me, "A conversation that you give a thumb"),
    who.element,
    content,
  );
}
