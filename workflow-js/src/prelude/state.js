// The prelude does no work itself. It notes what the script asks for and at which point (see ops.rs),
// and the host collects the notes each time that the script comes to a halt.

/**
 * @typedef {{ high: number, low: number, splits: number, draws: number }} Dice
 * @typedef {{ id: number, dice: Dice, inherited?: Gate, gate?: Gate, isGathered?: boolean }} Point
 * @typedef {{ decided: Promise<unknown>, at: Point, isAwaited: boolean, isGiven: boolean, before?: Gate }} Gate
 *   An approval that was asked for on the way to a point, and the one before it.
 * @typedef {(value: any) => void} Settle
 */

export const run = {
  /** @type {object[]} */
  notes: [],
  /** @type {Point} What the running code follows. */
  here: { id: 0, dice: { high: 0, low: 0, splits: 0, draws: 0 } },
  /** How many points there are. */
  points: 1,
  /** How many ended calls the script has heard of. */
  turn: 0,
  done: false,
};
