// Blind votes between two replies of a comparison.

import { call, pause } from "./api.js";
import { keeping, typing } from "./conversation.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { attempt, problem } from "./parts.js";
import { asked, reply } from "./report-replies.js";

const WAIT_MS = 500;

const side = (letter, text) => h("div.card.side", h("h2", h("span.badge", letter)), reply(text));

/** With no ballot left it calls `exhausted`, or without that waits for more until `signal` ends it. */
export function voting(path, signal, { lead, enough, exhausted }) {
  const [told, pair, outlet] = [h("div"), h("div", { "aria-live": "polite" }), h("div")];
  const count = h("small.counted", { role: "status" });
  let ballot;

  function show(next) {
    ballot = next.ballot;
    fill(told, keeping(next, "The text that you vote on"));
    fill(count, `${format.count(next.votes, "vote")} so far. ${lead}`);
    fill(
      pair,
      ballot
        ? [
            h("div.card.question", asked(ballot.messages, true)),
            h("div.sides", side("A", ballot.first), side("B", ballot.second)),
          ]
        : h("div.card.empty", typing(), h("p", "Weighing your votes")),
    );
    for (const each of choices) each.disabled = !ballot;
    scrollTo(0, 0);
    if (!ballot) return exhausted ? exhausted() : void pause(WAIT_MS).then(ask);
  }

  async function ask() {
    while (!signal.aborted) {
      try {
        const next = await call(`${path}/ballot`, { signal });
        fill(outlet);
        if (next.ballot || exhausted || ballot === undefined) return await show(next);
      } catch (error) {
        if (!signal.aborted) fill(outlet, problem(error.message));
      }
      await pause(WAIT_MS);
    }
  }

  const vote = (choice) => async () =>
    show(await call(`${path}/votes`, { body: { ballot_id: ballot.ballot_id, choice } }));

  let busy = false;
  const button = (key, label, work) =>
    h(
      "button",
      {
        "aria-keyshortcuts": key,
        // The second click of two would vote on a pair that nobody has read.
        async onclick({ detail }) {
          if (busy || detail > 1) return;
          busy = true;
          await attempt(outlet, [], work);
          busy = false;
        },
      },
      label,
      h("kbd", { "aria-hidden": "true" }, key),
    );
  const choices = [
    button(1, "A is better", vote("first")),
    button(2, "Tie", vote("tie")),
    button(3, "B is better", vote("second")),
  ];
  const buttons = [...choices, button(0, "Enough", enough)];
  for (const each of choices) each.disabled = true;

  function onkeydown(event) {
    if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    buttons.find((each) => each.getAttribute("aria-keyshortcuts") === event.key)?.click();
  }
  addEventListener("keydown", onkeydown, { signal });
  ask();
  const bar = h("div.ballot", { role: "group", "aria-label": "Your vote" }, buttons);
  return h("div.voting", told, pair, bar, count, outlet);
}
