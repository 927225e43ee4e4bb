// The globals that do several things at once.

import { lastGate } from "./approvals.js";
import { agent, conversations } from "./calls.js";
import { mix } from "./chance.js";
import { release } from "./messages.js";
import { run } from "./state.js";
import { check, describe, show } from "./values.js";

const OPTIONS = [
  ..."label phase schema model effort isolation agentType retries".split(" "),
  ..."disallowedTools bashCommandClamp".split(" "),
];

/** @type {WeakMap<object, number>} The point at which a gathered promise settled. */
const settledAt = new WeakMap();

/**
 * Runs `work` for each item at a point of its own, and goes on from the join of their ends.
 * @template T, R
 * @param {T[]} items
 * @param {(item: T, index: number, join: number) => Promise<R>} work
 * @param {string} [name] That of the global, if progress and the summary are to count the items.
 * @returns {Promise<R[]>}
 */
export function split(items, work, name) {
  const outer = run.here;
  const inherited = lastGate(outer);
  const join = { id: run.points, dice: outer.dice, inherited };
  const { high, low } = outer.dice;
  const nth = ++outer.dice.splits;
  run.points += items.length + 1;
  run.notes.push({ split: [outer.id, join.id, items.length, name] });
  return new Promise((resolve, reject) => {
    const results = new Array(items.length).fill(null);
    const ends = new Array(items.length).fill(0);
    let left = items.length;
    const arrive = () => {
      run.notes.push({ joined: [join.id, ends] });
      run.here = join;
    };
    items.forEach((item, index) => {
      const dice = { high: mix(high ^ mix(nth)), low: mix(low + index), splits: 0, draws: 0 };
      run.here = { id: join.id + 1 + index, dice, inherited };
      work(item, index, join.id).then(
        (result) => {
          results[index] = result;
          ends[index] = run.here.id;
          if (--left > 0) return;
          arrive();
          resolve(results);
        },
        (error) => {
          ends[index] = run.here.id;
          arrive();
          reject(error);
        },
      );
    });
    run.here = outer;
    if (left === 0) {
      Promise.resolve().then(arrive);
      resolve(results);
    }
  });
}

/**
 * Passes an item through stages. One that throws gives `null`.
 * @param {Function[]} stages
 * @param {unknown} item
 * @param {number} index
 * @param {number} join
 */
async function flow(stages, item, index, join) {
  let value = item;
  try {
    for (const stage of stages) {
      const from = run.here;
      const before = run.turn;
      value = await stage(value, item, index);
      // With no call in between, it is other items that have moved the point.
      if (run.turn === before) run.here = from;
    }
    run.notes.push({ item: [join, index, run.here.id, null] });
    return value;
  } catch (error) {
    run.notes.push({ item: [join, index, run.here.id, describe(error)] });
    return null;
  }
}

/**
 * @param {any} value
 * @returns {value is Descriptor}
 */
const hasGoal = (value) => typeof value?.goal === "string";

/** @param {Iterable<unknown>} tasks */
export async function parallel(tasks) {
  check(isList(tasks), "parallel() takes an array of functions");
  return await split([...tasks], flow.bind(null, [perform]), "parallel");
}

/** @param {unknown} task */
function perform(task) {
  if (typeof task === "function") return task();
  return hasGoal(task) ? agent(task.goal, task) : task;
}

/**
 * @param {Iterable<unknown>} items
 * @param {any[]} stages
 */
export async function pipeline(items, ...stages) {
  check(isList(items), "pipeline() takes an array of items, and then its stages");
  const functions = stages.map(toStage);
  return await split([...items], flow.bind(null, functions), "pipeline");
}

/** @param {any} value */
const isList = (value) => typeof value === "object" && value?.[Symbol.iterator];

/**
 * @param {any} stage
 * @returns {(previous: unknown, item: unknown, index: number) => unknown}
 */
function toStage(stage) {
  if (hasGoal(stage)) return (previous) => agent(`${stage.goal}\n\n${show(previous)}`, stage);
  check(typeof stage === "function", "a stage of pipeline() is a function or a descriptor");
  return (previous, item, index) => {
    const value = stage(previous, item, index);
    if (!hasGoal(value) || value === previous || value === item) return value;
    // Data can have a `goal` too. A descriptor has options beside it, and nothing else.
    const others = Object.keys(value).filter((key) => key !== "goal");
    const isCall = others.length > 0 && others.every((key) => OPTIONS.includes(key));
    return isCall || conversations.has(/** @type {object} */ (value.continuing))
      ? agent(value.goal, value)
      : value;
  };
}

// What comes after `Promise.all` follows all of its promises, not only the one that ended last.
for (const name of /** @type {const} */ (["all", "allSettled", "any", "race"])) {
  const native = /** @type {(values: unknown) => Promise<unknown>} */ (Promise[name].bind(Promise));
  /** @type {any} */ (Promise)[name] = (/** @type {any} */ values) => {
    if (!values?.[Symbol.iterator]) return native(values);
    const given = Array.from(values);
    const promises = given.map((value) => Promise.resolve(value));
    for (const promise of promises) {
      const note = () => settledAt.has(promise) || settledAt.set(promise, run.here.id);
      promise.then(note, note);
    }
    const join = { id: run.points++, dice: run.here.dice, inherited: lastGate(run.here) };
    run.here.isGathered = true;
    run.notes.push({ gather: [run.here.id, join.id] });
    return native(promises).finally(() => {
      run.notes.push({ joined: [join.id, promises.flatMap((it) => settledAt.get(it) ?? [])] });
      run.here = join;
      given.forEach(release);
    });
  };
}
