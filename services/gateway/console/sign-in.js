// Signing in, by a key or by the ticket of a link, and signing out.

import { call, key } from "./api.js";
import { h } from "./dom.js";
import { attempt, field, problem } from "./parts.js";
import { forgetPersona } from "./persona.js";

/** Returns why the ticket was refused, if it was. */
export async function redeem(ticket = "") {
  try {
    key.set((await call("/sign-in", { body: { ticket } })).key);
  } catch (error) {
    return error.message;
  }
}

/** Returns a warning, if the session could not be ended. */
export async function signOut() {
  const secret = key.get();
  key.forget();
  forgetPersona();
  try {
    await call("/sign-out", { body: {}, secret, signal: AbortSignal.timeout(5000) });
  } catch (error) {
    if (error.code !== "unauthorized")
      return "This browser has forgotten your sign-in, but modelyard could not be told to end it.";
  }
}

export default function signIn(done, reason) {
  const secret = h("input", {
    type: "password",
    autocomplete: "current-password",
    required: true,
    autofocus: true,
    pattern: "\\s*[!-~]+\\s*",
  });
  const button = h("button.primary", "Sign in");
  const outlet = h("div", reason && problem(reason));

  function onsubmit(event) {
    event.preventDefault();
    attempt(outlet, [button], async () => {
      key.set((await call("/sessions", { body: {}, secret: secret.value.trim() })).key);
      done();
    });
  }

  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.lead", "Open the link that modelyard printed as it started, or paste your key."),
    field("Key", secret),
    outlet,
    button,
    h("small", "The operator makes keys with ", h("code", "modelyard keys create"), "."),
  );
}
