// Running a script, and the children that it calls.

import { request } from "./calls.js";
import { split } from "./fanouts.js";
import { run } from "./state.js";
import { check, freeze, parse, toExactJson } from "./values.js";

/** @import { Settle } from "./state.js" */
/** @typedef {(own: { args: unknown, workflow: Function }) => () => Promise<unknown>} Program */

const MOST_NESTED = 64;

/** @type {Program[]} From the host: the script that was started, and then its children. */
export const programs = [];
/** @type {{ from: number, text: string, isPath: boolean, resolve: Settle, reject: Settle }[]} */
export const lookups = [];

/**
 * @param {number} index
 * @param {unknown} args
 * @param {number} depth
 */
export async function runScript(index, args, depth) {
  /**
   * @param {any} which
   * @param {unknown} input
   */
  async function workflow(which, input) {
    const isPath = typeof which?.scriptPath === "string";
    check(isPath || typeof which === "string", "workflow() takes a name or { scriptPath }");
    if (depth >= MOST_NESTED) throw new RangeError(`workflows are nested over ${MOST_NESTED} deep`);
    const json = toExactJson(input, "the input");
    const results = await split([json], async () => {
      const start = run.here;
      const text = (isPath ? which.scriptPath : which).toWellFormed();
      const origin = new Error();
      const found = await new Promise((resolve, reject) => {
        const refuse = (/** @type {string} */ message) =>
          reject(Object.assign(origin, { message }));
        lookups.push({ from: index, text, isPath, resolve, reject: refuse });
      });
      run.here = start;
      if (typeof found === "number") return await runScript(found, freeze(parse(json)), depth + 1);
      return await request(() => ({ workflow: [which, json, found] }));
    });
    return results[0];
  }
  return await programs[index]({ args: args ?? undefined, workflow })();
}

/**
 * Answers the first of the lookups.
 * @param {boolean} sound
 * @param {number | string} answer A script's index; or else why there is none, or what is wrong.
 */
export function found(sound, answer) {
  const lookup = lookups.shift();
  if (sound) lookup?.resolve(answer);
  else lookup?.reject(answer);
}
