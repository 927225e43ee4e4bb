// Requests to the server. `guard.rs` explains the two tokens.

const SESSION = "session";

/** Trades the link's token, if the address has one, for a session. */
export async function signIn() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  history.replaceState(null, "", "/");
  const headers = { authorization: `Bearer ${encodeURIComponent(token)}` };
  const response = await fetch("/api/session", { method: "POST", headers }).catch(() => null);
  // A used link does no harm in a browser that has its session already.
  if (response?.ok) localStorage.setItem(SESSION, await response.json());
}

/** @param {string} path @param {Record<string, string>} query @param {string} [body] */
async function request(path, query, body) {
  const response = await fetch(`/api/${path}?${new URLSearchParams(query)}`, {
    method: body === undefined ? "GET" : "POST",
    headers: {
      authorization: `Bearer ${localStorage.getItem(SESSION)}`,
      "content-type": "application/json",
    },
    body,
  }).catch(() => {
    throw new Error("The inspector is not answering. Is its command still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/**
 * Keeps the digits of an integer that a JavaScript number would round: it may be an id or an amount
 * that someone is about to approve.
 * @param {string} _ @param {unknown} value @param {{source: string}} [context]
 */
function exact(_, value, context) {
  if (!context || !Number.isInteger(value) || Number.isSafeInteger(value)) return value;
  return Reflect.get(JSON, "rawJSON")(context.source);
}

/** @template T @param {string} path @param {Record<string, string>} query @returns {Promise<T>} */
export async function get(path, query) {
  return JSON.parse(await (await request(path, query)).text(), exact);
}

/**
 * A run's rows, unless they are still at the version `known`.
 * @param {string} run @param {string} known @returns {Promise<import("./types").Steps | null>}
 */
export async function getSteps(run, known) {
  return (await request("steps", { run, known })).json();
}

/** @param {string} path @param {Record<string, string>} query */
export async function post(path, query, body = "") {
  await request(path, query, body);
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
