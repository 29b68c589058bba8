// Shows the page that the address names, to whoever is signed in.

import { call, key } from "./api.js";
import battle from "./battle.js";
import chat from "./chat.js";
import comparisons from "./comparisons.js";
import { fill, h, icon } from "./dom.js";
import leaderboard from "./leaderboard.js";
import { empty, problem } from "./parts.js";
import signIn, { redeem } from "./sign-in.js";
import submission from "./submission.js";
import submissions from "./submissions.js";
import submit from "./submit.js";

const PAGES = new Map([
  ["leaderboard", { label: "Leaderboard", show: leaderboard, forVoters: true }],
  [
    "submissions",
    { label: "Submissions", show: (visit) => (visit.id ? submission : submissions)(visit) },
  ],
  ["comparisons", { label: "Comparisons", show: comparisons }],
  ["sweeps", { label: "Sweep", show: submissions, unlisted: true }],
  ["submit", { label: "Submit", show: submit }],
  ["chat", { label: "Chat", show: chat, forVoters: true }],
  ["battle", { label: "Battle", show: battle, forVoters: true }],
]);

const [main, nav, account] = ["main", "nav", ".account"].map((part) =>
  document.querySelector(part),
);
let visiting = new AbortController();

function leave() {
  visiting.abort();
  visiting = new AbortController();
  return visiting.signal;
}

function present(title, content) {
  document.title = `${title} · modelyard`;
  fill(main, content);
  scrollTo(0, 0);
  const typing =
    matchMedia("(pointer: fine)").matches && main.querySelector("[autofocus], .composer textarea");
  (typing || main).focus({ preventScroll: true });
}

function askForKey(reason) {
  leave();
  key.forget();
  fill(nav);
  fill(account);
  present("Sign in", signIn(navigate, reason));
}

function showFrame(me, current) {
  const links = [...PAGES].filter(
    ([, page]) => !page.unlisted && (page.forVoters || me.role !== "voter"),
  );
  fill(
    nav,
    links.map(([name, { label }]) =>
      h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, icon(name), label),
    ),
  );
  const signOut = h("button.quiet", { onclick: () => askForKey() }, "Sign out");
  fill(account, h("span.who", me.name), h("span.tag", me.role), signOut);
}

async function navigate() {
  const signal = leave();
  let [name, id] = location.hash.split("/").slice(1);
  let refusal;
  if (name === "sign-in") {
    history.replaceState(null, "", "#/");
    refusal = await redeem(id);
    name = id = undefined;
  }
  if (!key.get()) return askForKey(refusal);
  name ||= "leaderboard";
  const page = PAGES.get(name);
  try {
    const me = await call("/me", { signal });
    showFrame(me, name);
    const content = page
      ? await page.show({ me, signal, id: id && decodeURIComponent(id) })
      : empty("There is no such page", "Pick one from the menu.");
    if (!signal.aborted) present(page?.label ?? "Not found", content);
  } catch (error) {
    if (!signal.aborted)
      present("Error", [problem(error.message), h("button", { onclick: navigate }, "Try again")]);
  }
}

addEventListener("hashchange", navigate);
addEventListener("signedout", (event) => askForKey(event.detail));
navigate();
