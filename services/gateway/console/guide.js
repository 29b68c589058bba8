// What else can be done with submissions, for those who have not read the manual.

import { h } from "./dom.js";

const way = (title, href, ...words) =>
  h("div.card", h("h2", href ? h("a", { href }, title, " →") : title), h("p", words));

export const guide = () =>
  h(
    "section",
    h("h2.group", "What you can do here"),
    h(
      "div.guide",
      way(
        "Sweep a setting",
        "#/submit?open=sampling",
        "Give several values, such as temperatures, and get a submission for each. They share one server.",
      ),
      way(
        "Compare models",
        "#/comparisons/new",
        "Vote blind between their replies, until it is clear which to keep.",
      ),
      way(
        "Serve LoRA adapters",
        "#/submit?open=serving",
        "Submit an adapter like any model. Those with the same base share its memory.",
      ),
      way(
        "Find a run's best checkpoint",
        null,
        "In a terminal, type ",
        h("code", "modelyard compare RUN"),
        " with its folder. Its checkpoints then show here, and the answer under Comparisons.",
      ),
      way(
        "Let idle models sleep",
        null,
        "One that is marked asleep holds no memory and costs nothing. The next message wakes it.",
      ),
      way(
        "See what it costs",
        null,
        "Device time is how long a model has held a GPU or CPU. Deactivate one to stop the clock.",
      ),
    ),
  );
