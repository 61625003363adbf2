import { askForKey, noteAnswer, storedKey } from "./key.js";

export class Problem extends Error {
  name = "Problem";

  constructor({ status, title, detail }) {
    super(detail);
    Object.assign(this, { status, title });
  }
}

/** `body` is an object, or JSON text that must arrive as it is. A refusal is thrown as a Problem. */
export async function send(method, url, body) {
  const key = storedKey();
  const headers = { Prefer: "quiet-problems", "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const text = typeof body === "object" ? JSON.stringify(body) : body;
  // On Back, a browser takes replies from its cache without asking, whichever key got them.
  const reply = await fetch(url, { method, headers, body: text, cache: "no-store" }).catch(() => {
    throw new Problem({ status: 503, detail: "The server cannot be reached." });
  });
  if (reply.headers.get("content-type") === "application/problem+json") {
    const problem = new Problem(await reply.json());
    if (problem.status === 401 && (key !== storedKey() || (await askForKey())))
      return send(method, url, body);
    throw problem;
  }
  if (!reply.ok) throw new Problem({ status: reply.status, detail: `The server answered ${reply.status}.` });
  noteAnswer(key);
  return reply;
}

export const get = async (url) => (await send("GET", url)).json();

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

export const NO_WORKER = "Waiting for a free worker…";

/** The finding of a route that a worker answers. `say` is told if none has taken it up. */
export async function ask(url, say, body) {
  for (;;) {
    const reply = await send(body ? "POST" : "GET", `${url}${url.includes("?") ? "&" : "?"}wait=5`, body);
    const found = await reply.json();
    if (reply.status !== 202) return found;
    if (found.state === "queued") say(NO_WORKER);
  }
}
