// Shows the page that the address names, to whoever is signed in.

import { call, key, STORED } from "./api.js";
import battle from "./battle.js";
import chat from "./chat.js";
import comparisons from "./comparisons.js";
import { fill, h, hasKeyboard, icon } from "./dom.js";
import { clock } from "./format.js";
import leaderboard from "./leaderboard.js";
import { empty, problem, worded } from "./parts.js";
import signIn, { redeem, signOut } from "./sign-in.js";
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
  ["sweeps", { label: "Sweep", show: submissions, under: "submissions" }],
  ["submit", { label: "Submit", show: submit }],
  ["chat", { label: "Chat", show: chat, forVoters: true }],
  ["battle", { label: "Battle", show: battle, forVoters: true }],
]);

const ENDED = "Your sign-in has ended: its key has expired, or was revoked. Sign in again.";

const [main, nav, account, outdated] = ["main", "nav", ".account", ".outdated"].map((part) =>
  document.querySelector(part),
);
const failedLooks = new Map();
let visiting = new AbortController();

function showAge({ detail }) {
  if (detail.error) failedLooks.set(detail.path, detail);
  else failedLooks.delete(detail.path);
  const [failed] = failedLooks.values();
  fill(
    outdated,
    failed && [h("b", `Not live since ${clock(failed.seen)}. `), worded(failed.error.message)],
  );
}

function leave() {
  main.inert = true; // or, while the next page loads, a second click would send its form again
  visiting.abort();
  visiting = new AbortController();
  return visiting.signal;
}

function present(title, content) {
  document.title = `${title} · modelyard`;
  fill(main, content).inert = false;
  scrollTo(0, 0);
  const typing = hasKeyboard() && main.querySelector("[autofocus], .composer textarea");
  (typing || main).focus({ preventScroll: true });
}

function askForKey(reason) {
  leave();
  fill(nav);
  fill(account);
  present("Sign in", signIn(navigate, reason));
}

function showFrame(me, current) {
  const links = [...PAGES].filter(
    ([, page]) => !page.under && (page.forVoters || me.role !== "voter"),
  );
  fill(
    nav,
    links.map(([name, { label }]) =>
      h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, icon(name), label),
    ),
  );
  async function onclick() {
    leave();
    askForKey(await signOut());
  }
  const out = h("button.quiet", { onclick }, "Sign out");
  fill(account, h("span.who", me.name), h("span.tag", me.role), out);
}

async function navigate() {
  const signal = leave();
  const [place, asked] = location.hash.split("?");
  const query = new URLSearchParams(asked);
  let [name, id] = place.split("/").slice(1);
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
    showFrame(me, page?.under ?? name);
    const content = page
      ? await page.show({ me, signal, query, id: id && decodeURIComponent(id) })
      : empty("There is no such page", "Pick one from the menu.");
    if (!signal.aborted) present(page?.label ?? "Not found", content);
  } catch (error) {
    const again = !(error.status < 429) && h("button", { onclick: navigate }, "Try again");
    if (!signal.aborted) present("Error", [problem(error.message), again]);
  }
}

addEventListener("hashchange", navigate);
addEventListener("signedout", () => {
  key.forget();
  askForKey(ENDED);
});
// Another tab has signed in or out.
addEventListener("storage", (event) => [STORED, null].includes(event.key) && navigate());
addEventListener("looked", showAge);
navigate();
