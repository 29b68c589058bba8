// One submission, live, with what can be done to it.

import { call, follow, modelPath } from "./api.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { attempt, card, heading, pill, problem, sleep } from "./parts.js";
import { fields, figures, latencyCurve, timeline, unfitReplies } from "./record.js";

/** Draws again only when `value` has changed, which keeps focus and selection where they are. */
function part(element, draw) {
  let drawn;
  element.show = (...value) => {
    const text = JSON.stringify(value);
    if (text !== drawn) fill(element, draw(...value));
    drawn = text;
  };
  return element;
}

export default async function submission({ id, signal }) {
  const path = modelPath(id);
  const outlet = h("div");
  const ask = (action, ...controls) =>
    attempt(outlet, controls, () => call(`${path}/${action}`, { body: {} }));
  const button = (label, action) =>
    h("button", { onclick: (event) => ask(action, event.target) }, label);

  const confirmation = h(
    "dialog.card",
    { "aria-label": "Tear down" },
    h("h2", `Tear down ${id}?`),
    h("p", "Its service and artifact are removed. Its record, log and votes stay."),
    h(
      "div.actions",
      { onclick: (event) => event.target.matches("button") && confirmation.close() },
      h("button", "Cancel"),
      h("button.danger.primary", { onclick: () => ask("teardown") }, "Tear it down"),
    ),
  );

  const top = part(h("div"), (name, repo, status, ending, asleep, waking) =>
    heading(
      [
        [name, " ", ending ? pill("pending", "tearing down") : pill(status)],
        (asleep || waking) && [" ", sleep(asleep, waking)],
      ],
      repo,
      status === "deployed" &&
        !ending && [
          h("a.button.primary", { href: `#/chat/${id}` }, "Chat"),
          button("Deactivate", "deactivate"),
        ],
      !["pending", "deployed"].includes(status) && !ending && button("Redeploy", "redeploy"),
      h("a.button", { href: `#/submit/${id}` }, "Resubmit"),
      status !== "torndown" &&
        !ending &&
        h("button.danger", { onclick: () => confirmation.showModal() }, "Tear down"),
    ),
  );
  const reason = part(h("div"), (error, status, why, notes) => [
    error && problem(error.message),
    notes?.map((note) => h("p.notice", note)),
    ["inactive", "torndown"].includes(status) && why && h("p.notice", why),
  ]);
  const tiles = part(h("div.tiles"), figures);
  const curve = part(h("div"), latencyCurve);
  const unfit = part(h("div"), unfitReplies);
  const facts = part(h("dl"), fields);
  const whole = part(h("pre", { tabindex: 0 }), (record) => JSON.stringify(record, null, 2));
  const stages = h("ol.timeline");
  const log = h("div.log", { role: "log", tabindex: 0, "aria-label": "Log" });
  const connection = h("span");

  const progress = {};
  let runs = [];
  const showStages = () => fill(stages, timeline(runs, progress));

  function show({ logs, ...record }) {
    runs = record.stages;
    const ending = runs.some((run) => run.name === "teardown" && run.state !== "done");
    const rest = [record.service?.asleep, record.stage === "wake"];
    top.show(record.model_name, record.model_repo, record.status, ending, ...rest);
    reason.show(record.error, record.status, record.status_reason, record.stress?.notes);
    curve.show(record.profile);
    unfit.show(record.family_friendly);
    for (const each of [tiles, facts, whole]) each.show(record);
    showStages();
  }

  let atEnd = true;
  log.onscroll = () => (atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40);

  function addLine({ timestamp, level, entry }) {
    log.append(h(`p.${level.toLowerCase()}`, h("time", format.clock(timestamp)), h("span", entry)));
    if (atEnd) requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
  }

  show(await call(path, { signal }));
  follow(`${path}/watch`, signal, {
    connected() {
      fill(log); // it is sent again from its start
      fill(connection, pill("deployed", "live"));
    },
    disconnected: () => fill(connection, pill("pending", "reconnecting")),
    record: show,
    log: addLine,
    progress: (report) => (progress[report.stage] = report),
  }).catch((error) => fill(outlet, problem(error.message)));
  const ticking = setInterval(() => runs.some((run) => run.running_since) && showStages(), 250);
  signal.addEventListener("abort", () => clearInterval(ticking));

  return [
    top,
    outlet,
    reason,
    tiles,
    h(
      "div.halves",
      card("Stages", stages),
      card("Latency", curve),
      card(["Log", connection], log),
      card("Record", facts, h("details", h("summary", "As JSON"), whole)),
    ),
    unfit,
    confirmation,
  ];
}
