// One submission, live, with what can be done to it.

import { call, follow, modelPath, poll } from "./api.js";
import { fill, h, refill } from "./dom.js";
import * as format from "./format.js";
import { action, attempt, card, heading, notice, pill, problem, sleep } from "./parts.js";
import { fields, figures, latencyCurve, sampling, unfitReplies } from "./record.js";
import { ENDED, timeline } from "./timeline.js";

const RESTORING = "It lost its service, and is being restored. There is nothing that you need do.";

/** Draws again only when `value` has changed, which keeps focus and selection where they are. */
function part(element, draw) {
  let drawn;
  element.show = (...value) => {
    const text = JSON.stringify(value);
    if (text !== drawn) refill(element, draw(...value));
    drawn = text;
  };
  return element;
}

export default async function submission({ id, signal }) {
  const path = modelPath(id);
  const outlet = h("div");
  const ask = (what) => () => call(`${path}/${what}`, { body: {} });
  const button = (label, what, enabled) => action(label, outlet, ask(what), { disabled: !enabled });

  const confirmation = h(
    "dialog.card",
    { "aria-label": "Tear down" },
    h("h2", `Tear down ${id}?`),
    h("p", "Its service and artifact are removed. Its record, log and votes stay."),
    h(
      "div.actions",
      { onclick: (event) => event.target.matches("button") && confirmation.close() },
      h("button", "Cancel"),
      h(
        "button.danger.primary",
        { onclick: () => attempt(outlet, [], ask("teardown")) },
        "Tear it down",
      ),
    ),
  );

  const top = part(h("div"), (name, repo, status, ending, asleep, waking) =>
    heading(
      [
        [name, " ", ending ? pill("pending", "tearing down") : pill(status)],
        (asleep || waking) && [" ", sleep(asleep, waking)],
      ],
      repo,
      // Deactivate keeps its place, so that a repeated click lands on nothing else.
      status === "deployed" && !ending
        ? h("a.button.primary", { href: `#/chat/${id}` }, "Chat")
        : status !== "pending" && button("Redeploy", "redeploy", !ending),
      button("Deactivate", "deactivate", status === "deployed" && !ending),
      h("a.button", { href: `#/submit/${id}` }, "Resubmit"),
      status !== "torndown" &&
        !ending &&
        h("button.danger", { onclick: () => confirmation.showModal() }, "Tear down"),
    ),
  );
  const reason = part(h("div"), (error, status, why, notes) => [
    error && problem(error.message),
    ["inactive", "torndown"].includes(status) && why && notice(why),
    notes.map(notice),
  ]);
  const tiles = part(h("div.tiles"), figures);
  const curve = part(h("div"), latencyCurve);
  const unfit = part(h("div.below.unfit"), unfitReplies);
  const facts = part(h("dl.facts"), fields);
  const used = part(h("div"), sampling);
  const whole = part(h("pre", { tabindex: 0 }), (record) => JSON.stringify(record, null, 2));
  const stages = h("ol.timeline");
  const log = h("div.log", { role: "log", tabindex: 0, "aria-label": "Log" });
  const connection = h("span");

  const progress = {};
  let runs = [];
  let lostAt;
  const showStages = () => fill(stages, timeline(runs, progress, lostAt ?? Date.now()));

  function show({ logs, ...record }) {
    runs = record.stages;
    const ending = runs.some((run) => run.name === "teardown" && run.state !== "done");
    const rest = [record.service?.asleep, record.stage === "wake"];
    top.show(record.model_name, record.model_repo, record.status, ending, ...rest);
    const notes = [
      runs.some((run) => run.name === "restore" && !ENDED.includes(run.state)) && RESTORING,
      record.reward_error,
      ...(record.stress?.notes ?? []),
    ];
    reason.show(record.error, record.status, record.status_reason, notes.filter(Boolean));
    curve.show(record.profile);
    unfit.show(record.family_friendly);
    for (const each of [tiles, facts, used, whole]) each.show(record);
    showStages();
  }

  let atEnd = true;
  log.onscroll = () => (atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40);

  function addLine({ timestamp, level, entry }) {
    log.append(h(`p.${level.toLowerCase()}`, h("time", format.clock(timestamp)), h("span", entry)));
    if (atEnd) requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
  }

  show(await call(path, { signal }));
  // A stream that is silent may be dead, which only a request of its own can show.
  const look = await poll(() => `/v1${path}`, signal, 5, Boolean);
  follow(`${path}/watch`, signal, {
    connected() {
      fill(log); // it is sent again from its start
      fill(connection, pill("deployed", "live"));
      lostAt = undefined;
      look();
    },
    disconnected() {
      fill(connection, pill("pending", "reconnecting"));
      lostAt ??= Date.now();
      look();
    },
    record: show,
    log: addLine,
    progress: (report) => (progress[report.stage] = report),
  }).catch((error) => fill(outlet, problem(error.message)));
  const ticking = setInterval(
    () => runs.some((run) => run.start && !ENDED.includes(run.state)) && showStages(),
    250,
  );
  signal.addEventListener("abort", () => clearInterval(ticking));

  return [
    top,
    outlet,
    reason,
    tiles,
    h(
      "div.halves",
      card("Stages", stages),
      card(["Log", connection], log),
      card("Sampling", used),
      card("Latency", curve),
    ),
    unfit,
    h("div.below", card("Record", facts, h("details", h("summary", "As JSON"), whole))),
    confirmation,
  ];
}
