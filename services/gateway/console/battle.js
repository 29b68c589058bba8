// Two anonymous replies, a vote, and then who was who.

import { call } from "./api.js";
import { conversation, keeping, labelOf, typing } from "./conversation.js";
import { fill, h } from "./dom.js";
import { attempt, differs, empty, heading, submitButton } from "./parts.js";
import { persona } from "./persona.js";

const WELCOME = "Two models answer. You learn which is which once you have voted.";
const CHOICES = [
  ["model_a", "A is better"],
  ["tie", "Tie"],
  ["model_b", "B is better"],
];

function side(letter) {
  const [name, text] = [h("span.name", "Anonymous"), h("p.reply", typing())];
  return {
    name,
    text,
    card: h("div.card.side", h("h2", h("span.badge", letter), h("div", name)), text),
  };
}

/** Resolves with the verdict. It never takes the focus itself, or typing a digit would vote. */
function ballot(battle, turn) {
  return new Promise((resolve) => {
    const outlet = h("div");
    const vote = (winner) =>
      attempt(outlet, buttons, async () => {
        resolve(await call(`/battles/${battle.battle_id}/vote`, { body: { winner } }));
        bar.remove();
        hint.remove();
      });
    const buttons = CHOICES.map(([winner, label], i) =>
      h(
        "button",
        { onclick: () => vote(winner), "aria-keyshortcuts": i + 1 },
        label,
        h("kbd", { "aria-hidden": "true" }, i + 1),
      ),
    );
    function onkeydown(event) {
      const button = !(event.ctrlKey || event.metaKey || event.altKey) && buttons[event.key - 1];
      if (!button) return;
      event.preventDefault();
      button.click();
    }
    const bar = h(
      "div.ballot",
      { tabindex: -1, role: "group", "aria-label": "Your vote", onkeydown },
      buttons,
    );
    const hint = h(
      "small.hint",
      "Vote to go on.",
      h("span.keys", " By keyboard, press Esc and then 1, 2 or 3."),
    );
    turn.append(bar, hint, outlet);
    turn.scrollIntoView({ block: "nearest" });
  });
}

/** The selects that say who battles. `asked()` gives that as fields of the request. */
function pairing(models) {
  const groups = [...Map.groupBy(models, (model) => model.ranking_group)]
    .filter(([, members]) => members.length > 1)
    .map(([name]) => name);
  const named = ["One model", "The other model"].map((label, at) =>
    h(
      "select",
      { "aria-label": label },
      models.map((model, i) =>
        h("option", { value: model.id, selected: i === at }, labelOf(model)),
      ),
    ),
  );
  const pair = h("select", { "aria-label": "Pair", onchange: show }, [
    groups.map((name) => h("option", groups.length > 1 ? `Any two of ${name}` : "Any two")),
    h("option", "Two that I name"),
  ]);
  const isNamed = () => pair.selectedIndex === groups.length;
  const choices = h("div.named");
  function show() {
    fill(choices, isNamed() && [named[0], "against", named[1], h("small", "Sides are shuffled.")]);
  }
  show();
  const asked = () =>
    isNamed()
      ? { models: named.map((choice) => choice.value) }
      : { ranking_group: groups[pair.selectedIndex] };
  return { pair, choices, asked };
}

/** The conversation as OpenAI's messages, after those that were `pasted`. */
function afterMessages(pasted, { memory, bot_name, chat_history }) {
  let earlier;
  try {
    earlier = JSON.parse(pasted);
  } catch (error) {
    throw new Error(`The earlier messages are not JSON: ${error.message}`);
  }
  const system = [memory, bot_name !== "Bot" && `Your name is ${bot_name}.`].filter(Boolean);
  const said = chat_history.map(({ sender, message }) => ({
    role: sender === "user" ? "user" : "assistant",
    content: message,
  }));
  const opening = system.map((content) => ({ role: "system", content }));
  return { messages: opening.concat(earlier, said) };
}

export default async function battle({ me, signal }) {
  const { models } = await call("/contenders", { signal });
  if (models.length < 2) {
    return [
      heading("Battle"),
      empty("Too few models", "A battle needs two deployed models.", submitButton(me)),
    ];
  }
  const { pair, choices, asked } = pairing(models);
  const who = persona(true);

  async function answer(said, turn) {
    const sides = { a: side("A"), b: side("B") };
    turn.append(h("div.sides", sides.a.card, sides.b.card));
    const pasted = who.read().earlier.trim();
    const { models: pair } = asked();
    if (pair && pair[0] === pair[1]) throw new Error("Pick two different models.");
    const replies = await call("/battles", {
      body: { ...(pasted ? afterMessages(pasted, said) : said), ...asked() },
      signal,
    });
    for (const [letter, { text }] of Object.entries(sides)) fill(text, replies[`reply_${letter}`]);
    turn.append(...(replies.notes ?? []).map((note) => h("small.counted", note)));
    const verdict = await ballot(replies, turn);
    for (const [letter, { name, card }] of Object.entries(sides)) {
      fill(name, verdict[`model_name_${letter}`]);
      name.after(differs({ differs: verdict[`differs_${letter}`] }) || "");
      card.classList.add("revealed", verdict.winner === `model_${letter}` ? "won" : "other");
    }
    const kept = verdict.winner === "model_b" ? "b" : "a";
    turn.append(
      h("small.counted", `Your vote is in. A new pair goes on from reply ${kept.toUpperCase()}.`),
    );
    return replies[`reply_${kept}`];
  }

  const content = h("div");
  const restart = () => fill(content, conversation(answer, WELCOME, who));
  restart();
  function onkeydown({ key, isComposing }) {
    if (key === "Escape" && !isComposing) content.querySelector(".ballot")?.focus();
  }
  addEventListener("keydown", onkeydown, { signal });
  return h(
    "div.narrow.tall.arena",
    heading("Battle", null, pair, h("button", { onclick: restart }, "New conversation")),
    choices,
    keeping(me, "A conversation that you vote on"),
    who.element,
    content,
  );
}
