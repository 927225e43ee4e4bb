// Defines a script's globals. Its exports are what the host reads and calls.

import * as calls from "./calls.js";
import { stopClock } from "./chance.js";
import { fail, failIfUnhandled, sortRejections } from "./failure.js";
import { parallel, pipeline } from "./fanouts.js";
import { receive } from "./messages.js";
import { runScript } from "./scripts.js";
import { run } from "./state.js";
import { freeze, toExactJson, toJson } from "./values.js";

export { hear } from "./calls.js";
export { rejections } from "./failure.js";
export { found, lookups, programs } from "./scripts.js";

/** The script's result as JSON. It may be large, and in a note it would be escaped twice. */
export let result = "";

/** @param {{ args: unknown, now: number, seed: [number, number], total: number | null }} setting */
export function begin({ args, now, seed: [high, low], total }) {
  const { agent, phase, log, approve, ask, emit, setTimeout, clearTimeout, tokens } = calls;
  // The cap counts input too, so a loop that went by output alone would run into it and fail.
  const remaining = () => (total === null ? Infinity : Math.max(total - tokens.all, 0));
  Object.assign(globalThis, { agent, parallel, pipeline, phase, log, approve, ask, emit });
  Object.assign(globalThis, {
    patched: calls.patched,
    sh: calls.sh,
    receive,
    setTimeout,
    clearTimeout,
    budget: Object.freeze({ total, spent: () => tokens.output, remaining }),
    console: { log, info: log, warn: log, error: log, debug: log },
  });
  // `Atomics.wait` would block where no limit reaches it.
  for (const name of ["Atomics", "SharedArrayBuffer"]) Reflect.deleteProperty(globalThis, name);
  // An error must reach back through the prelude's own frames to the script's line.
  Object.assign(Error, { stackTraceLimit: 16 });
  stopClock(now);
  Object.assign(run.here.dice, { high, low });
  main(args).catch(fail);
}

/** @param {unknown} args */
async function main(args) {
  try {
    const value = await runScript(0, freeze(args), 0);
    const end = run.here;
    try {
      result = toExactJson(value, "result");
    } catch (error) {
      return fail(error, "the result is not JSON: ");
    }
    for (const stored of calls.emitting) await stored;
    failIfUnhandled();
    const left = calls.unfinished();
    if (left > 0) calls.log(`the script has returned without waiting for ${left} of its calls`);
    if (!run.done) run.notes.push({ returned: [end.id] });
    run.done = true;
  } catch (error) {
    for (const stored of calls.emitting) await stored;
    fail(error);
  }
}

export function giveUp() {
  failIfUnhandled();
  fail("the script waits for a promise that nothing can settle");
}

export function report() {
  sortRejections();
  const reported = run.notes;
  run.notes = [];
  return toJson(reported);
}
