// Signing in, by a key or by the ticket of a link.

import { call, key } from "./api.js";
import { h } from "./dom.js";
import { attempt, field, problem } from "./parts.js";

/** Returns why the ticket was refused, if it was. */
export async function redeem(ticket = "") {
  try {
    key.set((await call("/sign-in", { body: { ticket } })).key);
  } catch (error) {
    return error.message;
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
      await call("/me", { secret: secret.value.trim() });
      key.set(secret.value.trim());
      done();
    });
  }

  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.lead", "Paste your key. It stays in this browser."),
    field("Key", secret),
    outlet,
    button,
    h("small", "The operator makes keys with ", h("code", "modelyard keys create"), "."),
  );
}
