// Calls the gateway with the visitor's key, which is kept in this browser and sent in no URL.

export const STORED = "modelyard.key";
const RETRY_MS = 1500;
const PATIENCE_MS = 15_000;
const SILENT = "modelyard does not answer. Check that it runs, and your connection.";

export const key = {
  get: () => localStorage.getItem(STORED),
  set: (secret) => localStorage.setItem(STORED, secret),
  forget: () => localStorage.removeItem(STORED),
};

async function request(path, { body, signal, secret = key.get() } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (secret) headers.Authorization = `Bearer ${secret}`;
  const method = body ? "POST" : "GET";
  // Relative, so that the gateway may stand behind a proxy under any path.
  const response = await fetch(`.${path}`, {
    method,
    headers,
    signal,
    body: JSON.stringify(body),
  }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(SILENT);
  });
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  const { code, message = SILENT } = failure?.error ?? {};
  if (code === "unauthorized" && secret === key.get()) dispatchEvent(new Event("signedout"));
  throw Object.assign(new Error(message), { status: response.status, code });
}

/** With a `body` it is a POST. */
export const call = async (path, options) => (await request(path, options)).json();

export const modelPath = (id) => `/models/${encodeURIComponent(id)}`;

export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Calls `handlers[event](data)` for each server-sent event, and connects again when cut off. */
export async function follow(path, signal, handlers) {
  while (!signal.aborted) {
    try {
      const { body } = await request(path, { signal });
      const reader = body.pipeThrough(new TextDecoderStream()).getReader();
      handlers.connected();
      let rest = "";
      for (let read = await reader.read(); !read.done; read = await reader.read()) {
        const blocks = (rest + read.value).split("\n\n");
        rest = blocks.pop();
        for (const block of blocks) {
          const [, event, data] = block.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
          if (event) handlers[event]?.(JSON.parse(data));
        }
      }
    } catch (error) {
      if (error.status < 500 && error.status !== 429) throw error;
    }
    handlers.disconnected();
    await pause(RETRY_MS);
  }
}

/**
 * Shows what `path()` gives now, and again whenever that changes. Returns a way to look sooner.
 * After each look and at the end, a `looked` event says when it was last seen, and why not now.
 */
export async function poll(path, signal, seconds, show) {
  let shown, seen;
  function tell(error) {
    const detail = { path, seen, error: !signal.aborted && error };
    dispatchEvent(new CustomEvent("looked", { detail }));
  }
  async function look() {
    const asked = path();
    const patient = seen ? AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]) : signal;
    const text = await (await request(asked, { signal: patient })).text();
    seen = Date.now();
    if (asked !== path() || asked + text === shown) return;
    shown = asked + text;
    show(JSON.parse(text));
  }
  const quietly = () => look().then(tell, tell);
  await look();
  if (signal.aborted) return quietly;
  const timer = setInterval(() => document.hidden || quietly(), seconds * 1000);
  signal.addEventListener("abort", () => {
    clearInterval(timer);
    tell();
  });
  document.addEventListener("visibilitychange", () => document.hidden || quietly(), { signal });
  return quietly;
}
