// Two anonymous replies, a vote, and then who was who.

import { call } from "./api.js";
import { conversation, typing } from "./conversation.js";
import { fill, h } from "./dom.js";
import { attempt, empty, heading, options, submitButton } from "./parts.js";

const CHOICES = [
  ["model_a", "A is better"],
  ["tie", "Tie"],
  ["model_b", "B is better"],
];

function side(letter) {
  const [name, text] = [h("span.name", "Anonymous"), h("p.reply", typing())];
  return { name, text, card: h("div.card.side", h("h2", h("span.badge", letter), name), text) };
}

/** Resolves with the verdict once a vote has been taken. */
function ballot(battle, turn) {
  return new Promise((resolve) => {
    const outlet = h("div");
    const vote = (winner) =>
      attempt(outlet, buttons, async () => {
        resolve(await call(`/battles/${battle.battle_id}/vote`, { body: { winner } }));
        bar.remove();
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
    turn.append(bar, outlet);
    bar.focus({ preventScroll: true });
    turn.scrollIntoView({ block: "nearest" });
  });
}

export default async function battle({ me, signal }) {
  const { data: models } = await call("/v1/models", { signal });
  const groups = [...Map.groupBy(models, (model) => model.ranking_group)].filter(
    ([, members]) => members.length > 1,
  );
  if (!groups.length) {
    return [
      heading("Battle"),
      empty(
        "Too few models",
        "A battle needs two deployed models in one ranking group.",
        submitButton(me),
      ),
    ];
  }
  const group = h(
    "select",
    { "aria-label": "Ranking group" },
    options(groups.map(([name]) => name)),
  );

  async function answer(said, turn) {
    const sides = { a: side("A"), b: side("B") };
    turn.append(h("div.sides", sides.a.card, sides.b.card));
    const replies = await call("/battles", {
      body: { ...said, ranking_group: group.value },
      signal,
    });
    for (const [letter, { text }] of Object.entries(sides)) fill(text, replies[`reply_${letter}`]);
    const verdict = await ballot(replies, turn);
    for (const [letter, { name, card }] of Object.entries(sides)) {
      fill(name, verdict[`model_name_${letter}`]);
      card.classList.add("revealed", verdict.winner === `model_${letter}` ? "won" : "other");
    }
    const kept = verdict.winner === "model_b" ? "b" : "a";
    turn.append(
      h("small.counted", `Your vote is in. A new pair goes on from reply ${kept.toUpperCase()}.`),
    );
    return replies[`reply_${kept}`];
  }

  const content = h("div");
  const restart = () =>
    fill(
      content,
      conversation(answer, "Two models answer. You learn which two once you have voted."),
    );
  restart();
  return h(
    "div.narrow.tall.arena",
    heading(
      "Battle",
      null,
      groups.length > 1 && group,
      h("button", { onclick: restart }, "New conversation"),
    ),
    content,
  );
}
