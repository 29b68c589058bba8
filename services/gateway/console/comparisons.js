// The list of the visitor's comparisons, and the form that starts one.

import { call, poll } from "./api.js";
import comparison from "./comparison.js";
import { h, icon, refill } from "./dom.js";
import * as format from "./format.js";
import { attempt, differs, empty, field, heading, submitButton, table } from "./parts.js";
import { extent, statusPill, subject } from "./report.js";

const MOST_ROWS = 100;
const OTHER_WAYS = "For a training run, your own data or a model as judge, use modelyard compare.";
const COLUMNS = [
  ["Comparison", "model"],
  ["Status", "state"],
  ["Developer", "wide"],
  ["Started", "wide"],
];

const link = ({ comparison_id }) => `#/comparisons/${encodeURIComponent(comparison_id)}`;

const shown = (each) =>
  h(
    "tr",
    h(
      "td.model",
      h("a.name", { href: link(each) }, (each.status === "done" && each.verdict) || subject(each)),
      h("small", each.status === "done" && `${subject(each)} · `, extent(each)),
    ),
    h("td.state", statusPill(each.status)),
    h("td.wide.by", each.developer_uid ?? "–"),
    h("td.wide.when", format.moment(each.timestamp)),
  );

async function list({ signal }) {
  const content = h("div");
  const show = ({ comparisons }) =>
    refill(
      content,
      comparisons.length
        ? h("div.card.flush", table(COLUMNS, comparisons.map(shown)))
        : empty("No comparisons yet", [
            "Start one here, or on your own data with ",
            h("code", "modelyard compare RUN --data FILE"),
          ]),
      comparisons.length === MOST_ROWS && h("p.pager.faint", `These are the newest ${MOST_ROWS}.`),
    );
  await poll(() => `/comparisons?limit=${MOST_ROWS}`, signal, 3, show);
  const start = h("a.button.primary", { href: "#/comparisons/new" }, icon("submit"), "Compare");
  return [heading("Comparisons", "Which model is best? The newest first.", start), content];
}

async function form({ me, query, signal }) {
  const { total, submissions } = await call("/submissions?status=deployed&limit=1000", { signal });
  const top = heading("Compare", "Each candidate answers the built-in prompts, as it is served.");
  if (!total) {
    return [top, empty("Nothing is deployed", "Submit the models to compare.", submitButton(me))];
  }
  const choices = submissions.map(({ submission_id: value, ...row }) =>
    h(
      "label.check",
      h("input", {
        type: "checkbox",
        name: "candidate",
        value,
        checked: query.has("id", value),
      }),
      h("span", row.model_name, differs(row), row.model_name !== value && h("small", value)),
    ),
  );
  function narrow({ target }) {
    const wanted = target.value.trim().toLowerCase();
    for (const each of choices)
      each.hidden = !each.control.checked && !each.textContent.toLowerCase().includes(wanted);
  }
  const search = h("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search",
    oninput: narrow,
    onkeydown: (event) => event.key === "Enter" && event.preventDefault(),
  });
  const judge = h(
    "select",
    h("option", { value: "me" }, "Me, voting blind"),
    h("option", { value: "" }, "None: only look for flaws"),
  );
  const [button, outlet] = [h("button.primary", "Start"), h("div")];

  function onsubmit(event) {
    event.preventDefault();
    attempt(outlet, [button], async () => {
      const submission_ids = new FormData(event.target).getAll("candidate");
      if (submission_ids.length < (judge.value ? 2 : 1))
        throw new Error(judge.value ? "Tick two or more to vote between." : "Tick a candidate.");
      const body = { submission_ids, judge: judge.value ? { name: judge.value } : null };
      location.hash = link(await call("/comparisons", { body }));
    });
  }

  return h(
    "div.narrow",
    top,
    h(
      "form.card.stack",
      { onsubmit },
      h(
        "div.field",
        { role: "group", "aria-label": "Candidates" },
        h("span", "Candidates"),
        choices.length > 8 && search,
        h("div.candidates", choices),
        total > choices.length && h("small", `These are the newest ${choices.length} of ${total}.`),
      ),
      field("Judge", judge, OTHER_WAYS),
      outlet,
      h("div.actions", button),
    ),
  );
}

export default function comparisons(visit) {
  if (visit.id === "new") return form(visit);
  return (visit.id ? comparison : list)(visit);
}
