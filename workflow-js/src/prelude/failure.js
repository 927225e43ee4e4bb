// How a script fails: by what it throws, or by a rejection that it never handles.

import { run } from "./state.js";
import { describe } from "./values.js";

/** @type {[object, unknown, boolean][]} From the host: promise, reason, and whether now handled. */
export const rejections = [];
/** @type {Map<object, unknown>} */
const unhandled = new Map();

/**
 * @param {any} error
 * @param {string} [context]
 */
export function fail(error, context = "") {
  if (run.done) return;
  run.done = true;
  const { text, stack } = describe(error);
  const kind = ["rejected", "invalid_output"].find((it) => it === error?.kind) ?? null;
  run.notes.push({ threw: [{ text: context + text, stack }, kind] });
}

export function sortRejections() {
  for (const [promise, reason, handled] of rejections.splice(0)) {
    if (handled) unhandled.delete(promise);
    else unhandled.set(promise, reason);
  }
}

export function failIfUnhandled() {
  sortRejections();
  for (const reason of unhandled.values()) fail(reason, "a rejection was never handled: ");
}
