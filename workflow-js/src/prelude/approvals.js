// Holds up the calls that may write while an approval that the script has run past is open.

import { run } from "./state.js";

/** @import { Gate, Point } from "./state.js" */

/** @type {Set<Gate>} Those that are not given yet, and that nothing waits for. */
const overlooked = new Set();

/**
 * A promise that notices whether anything waits for it.
 * @extends {Promise<any>}
 */
class Approval extends Promise {
  onWait = () => {};

  static get [Symbol.species]() {
    return Promise;
  }

  /** @param {any} [onValue] @param {any} [onError] @returns {any} */
  // biome-ignore lint/suspicious/noThenProperty: `await` calls this.
  then(onValue, onError) {
    this.onWait();
    return super.then(onValue, onError);
  }
}

/** @param {Point} point The newest gate that what starts there has run past. */
export const lastGate = (point) => point.gate ?? point.inherited;

/** @param {Promise<unknown>} decided */
export function watch(decided) {
  const at = run.here;
  const gate = { decided, at, isAwaited: false, isGiven: false, before: lastGate(at) };
  at.gate = gate;
  overlooked.add(gate);
  const given = () => {
    gate.isGiven = true;
    overlooked.delete(gate);
  };
  decided.then(given, () => {});
  const approval = new Approval((resolve, reject) => decided.then(resolve, reject));
  approval.onWait = () => {
    gate.isAwaited = true;
    overlooked.delete(gate);
  };
  return approval;
}

/** Whether a call that starts now may have to wait. */
export const isGated = () => overlooked.size > 0 || lastGate(run.here) !== undefined;

/** Notes the gates of a call that starts now. What it gives waits for them, or throws a rejection. */
export function gates() {
  const last = lastGate(run.here);
  return async () => {
    const open = [...overlooked];
    for (let gate = last; gate; gate = gate.before) {
      // In `Promise.all(items.map(..))`, one item's approval is not another's.
      if (!gate.isGiven && !(gate.isAwaited && gate.at.isGathered)) open.push(gate);
    }
    for (const gate of open) await gate.decided;
  };
}
