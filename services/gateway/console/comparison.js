// One comparison: its progress, its owner's votes, and then its answer.

import { call, download, poll } from "./api.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { action, problem, submissionLink } from "./parts.js";
import { answer, comparisonHeading } from "./report.js";
import { voting } from "./voting.js";

const progress = ({ status, progress: step }) =>
  h(
    "div.card.working",
    h("h2", step?.doing ?? (status === "queued" ? "Waiting for the scorer" : "Starting")),
    h("progress", {
      "aria-label": "Progress",
      max: step?.total,
      value: step?.total ? step.done : null,
    }),
    step?.total > 0 && h("small", `${format.whole(step.done)} of ${format.whole(step.total)}`),
  );

export default async function comparison({ id, signal }) {
  const path = `/comparisons/${encodeURIComponent(id)}`;
  const [top, outlet, content] = [h("div"), h("div"), h("div")];
  const button = (label, work) => action(label, outlet, work);
  const [ending, voted] = [new AbortController(), new AbortController()];
  const atWork = AbortSignal.any([signal, ending.signal]);
  const cancel = button("Cancel", async () => show(await call(`${path}/cancel`, { body: {} })));
  let status, isVoting;

  async function showAnswer() {
    const comparison = await call(path, { signal });
    // The figures outlast the replies.
    const report = await call(`${path}/report`, { signal }).catch((error) => {
      fill(outlet, problem(error.message));
      return { comparison, samples: [] };
    });
    const canCheck =
      comparison.judging?.labelled_by === "model" &&
      report.samples.length > 0 &&
      (await call(`${path}/ballot`, { signal })).ballot;
    fill(
      top,
      comparisonHeading(
        comparison,
        canCheck && button("Check the judge yourself", () => checkJudge(comparison)),
        button("Save as HTML", () => download(`${path}/report.html`, `${id}.html`)),
      ),
    );
    fill(content, answer(report, submissionLink));
  }

  function checkJudge(comparison) {
    const checking = new AbortController();
    async function enough() {
      await showAnswer();
      checking.abort();
    }
    fill(top, comparisonHeading(comparison));
    fill(
      content,
      voting(path, AbortSignal.any([signal, checking.signal]), {
        lead: "The judge has seen these pairs. Your votes show how often it agrees with you.",
        enough,
        exhausted: enough,
      }),
    );
  }

  const ownVotes = () =>
    voting(path, AbortSignal.any([atWork, voted.signal]), {
      lead: "You learn who wrote what at the end. It stops asking once it knows the best.",
      async enough() {
        const concluded = await call(`${path}/conclude`, { body: {} });
        voted.abort();
        await show(concluded);
      },
    });

  function show(comparison) {
    if (atWork.aborted) return;
    if (["done", "failed", "cancelled"].includes(comparison.status)) {
      ending.abort();
      return showAnswer().catch((error) => fill(outlet, problem(error.message)));
    }
    // Drawn only when it changes, so that Cancel keeps the focus.
    if (comparison.status !== status) fill(top, comparisonHeading(comparison, cancel));
    status = comparison.status;
    // Between two rounds of votes it is at work again, and the ballots stay on the page.
    if (voted.signal.aborted || !(isVoting || status === "voting"))
      return fill(content, progress(comparison));
    if (!isVoting) fill(content, ownVotes());
    isVoting = true;
  }

  await show(await call(path, { signal }));
  if (!atWork.aborted) await poll(() => path, atWork, 1, show);
  return [top, outlet, content];
}
