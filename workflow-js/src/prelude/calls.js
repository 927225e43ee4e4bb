// The globals that ask one thing of the host.

import { gates, isGated, lastGate, watch } from "./approvals.js";
import { fail } from "./failure.js";
import { run } from "./state.js";
import { check, optional, show, toExactJson, toJson } from "./values.js";

/** @import { Point, Settle } from "./state.js" */

const EFFORTS = ["low", "medium", "high", "xhigh", "max"];

/** @type {Map<number, { end: Point, resolve: Settle, reject: Settle, origin?: Error, isDetailed: boolean }>} */
const pending = new Map();
/** @type {WeakMap<object, number>} What `detailed` calls have given, each with the call's end. */
export const conversations = new WeakMap();
/** @type {Set<Promise<unknown>>} */
export const emitting = new Set();
/** The tokens of the calls that the script has heard of. */
export const tokens = { output: 0, all: 0 };

/**
 * @param {any} work
 * @param {Settle} resolve
 * @param {Settle} reject
 * @param {Error} [origin] Gives a rejection the place of the call.
 */
function start(work, resolve, reject, origin) {
  const id = run.points++;
  const isDetailed = Boolean(work.agent?.detailed);
  // Approvals that are asked for together do not hold up what follows each other.
  const inherited = work.approve ? run.here.inherited : lastGate(run.here);
  const end = { id, dice: run.here.dice, inherited };
  pending.set(id, { end, resolve, reject, origin, isDetailed });
  run.notes.push({ start: [run.here.id, id, work] });
  return id;
}

/**
 * @param {() => object} describe
 * @param {boolean} [mayThrow] Noting the place of a call is costly, so it is done only then.
 * @returns {Promise<any>}
 */
export function request(describe, mayThrow = true) {
  const origin = mayThrow ? new Error() : undefined;
  return new Promise((resolve, reject) => start(describe(), resolve, reject, origin));
}

/**
 * @param {string} prompt
 * @param {AgentOptions | null} [options]
 */
export function agent(prompt, options) {
  if (!isGated()) return callAgent(prompt, options, false);
  const approvals = gates();
  // Only the host knows whether the agent may write. If so it skips the call.
  return callAgent(prompt, options, true).catch(async (error) => {
    if (error?.kind !== "skipped") throw error;
    await approvals();
    return await callAgent(prompt, options, false);
  });
}

/**
 * @param {string} prompt
 * @param {AgentOptions | null | undefined} options
 * @param {boolean} gated
 */
function callAgent(prompt, options, gated) {
  return request(
    () => {
      check(typeof prompt === "string", "agent() takes a prompt, which is a string");
      const { label, phase, schema, model, effort, isolation, agentType, retries } = options ?? {};
      check(!effort || EFFORTS.includes(effort), `effort is one of ${EFFORTS}`);
      check(!isolation || isolation === "worktree", "the only isolation is 'worktree'");
      const fallback = [options?.fallback ?? []].flat();
      const areNames = fallback.every((name) => typeof name === "string");
      check(areNames, "fallback is a model's name, or a list of them");
      const tries = retries ?? 0;
      check(Number.isInteger(tries) && tries >= 0 && tries < 2 ** 32, "retries is a whole number");
      return {
        agent: {
          prompt,
          label: optional(label),
          phase: optional(phase),
          schema: schema ? toJson(schema) : undefined,
          model: optional(model),
          fallback,
          effort: optional(effort),
          type: optional(agentType),
          isolated: Boolean(isolation),
          retries: tries,
          detailed: Boolean(options?.detailed),
          continuing: endOf(options?.continuing),
          history: messages(options?.history ?? []),
          disallowed: rules(options?.disallowedTools, "disallowedTools"),
          clamp: rules(options?.bashCommandClamp, "bashCommandClamp"),
          gated: gated || undefined,
        },
      };
    },
    Boolean(options?.schema || options?.agentType || options?.continuing || options?.history),
  );
}

/**
 * @param {unknown} list
 * @param {string} name
 */
function rules(list, name) {
  if (list === undefined || list === null) return undefined;
  const areRules = Array.isArray(list) && list.every((rule) => typeof rule === "string");
  check(areRules, `${name} is a list of strings`);
  return list;
}

/**
 * @param {string} line
 * @param {ShellOptions | null} [options]
 */
export function sh(line, options) {
  const call = () =>
    request(() => {
      check(typeof line === "string", "sh() takes a command line, which is a string");
      const { writes, once, cwd, label, timeoutMs = 600_000, ...others } = options ?? {};
      const known = "the options of sh() are writes, once, cwd, label and timeoutMs";
      check(Object.keys(others).length === 0, known);
      check(Number.isSafeInteger(timeoutMs) && timeoutMs > 0, "timeoutMs is a whole number");
      check(once === undefined || (writes && optional(once)), "once takes a key, and writes: true");
      const place = { once: optional(once), cwd: optional(cwd), label: optional(label) };
      return { sh: { line, writes: Boolean(writes), timeoutMs, ...place } };
    });
  if (!isGated() || !options?.writes) return call();
  // By the next job, an `await` of the approval has made itself known.
  return Promise.resolve().then(gates()).then(call);
}

/** @param {any} earlier */
function endOf(earlier) {
  if (earlier === undefined) return undefined;
  // To go on without it would lose the conversation in silence.
  check(earlier !== null, "continuing is null, as after a call that has failed");
  const end = conversations.get(earlier);
  check(end !== undefined, "continuing takes what a call with { detailed: true } has given");
  return end;
}

/** @param {any} history */
function messages(history) {
  const form = "history is a list of { role: 'user' or 'assistant', content: a string }";
  check(Array.isArray(history), form);
  return Array.from(history, (/** @type {any} */ message) => {
    const { role, content } = message ?? {};
    check((role === "user" || role === "assistant") && typeof content === "string", form);
    return { role, content };
  });
}

/**
 * @param {Risk} risk
 * @param {unknown} action
 */
export function approve(risk, action) {
  const decided = request(() => {
    check(/^G[0-3]$/.test(risk), "approve() takes a risk, from 'G0' to 'G3', and an action");
    return { approve: [String(risk), toExactJson(action, "the action")] };
  });
  return watch(decided);
}

/**
 * @param {string} question
 * @param {object} [schema]
 */
export function ask(question, schema) {
  return request(() => {
    check(typeof question === "string", "ask() takes a question, which is a string");
    return { ask: [question, toJson(schema ?? { type: "string" })] };
  });
}

/** @param {string} name */
export function patched(name) {
  return request(() => {
    check(typeof name === "string", "patched() takes a name, which is a string");
    return { patched: name };
  });
}

/** @param {unknown} value */
export function emit(value) {
  const json = toExactJson(value, "the value");
  const stored = request(() => ({ emit: json })).then(() => void emitting.delete(stored));
  emitting.add(stored);
}

/** @param {unknown[]} parts */
export function log(...parts) {
  run.notes.push({ log: [run.here.id, parts.map(show).join(" ")] });
}

/** @param {unknown} title */
export function phase(title) {
  run.notes.push({ phase: [run.here.id, String(title)] });
}

/**
 * @param {Function} callback
 * @param {unknown} [delay]
 * @param {unknown[]} rest
 */
export function setTimeout(callback, delay, ...rest) {
  check(typeof callback === "function", "setTimeout() takes a function");
  const sleep = Math.min(Math.max(Math.ceil(Number(delay)) || 0, 0), 2 ** 40);
  return start({ sleep }, () => callback(...rest), fail);
}

/** @param {number} id */
export function clearTimeout(id) {
  if (pending.get(id)?.reject === fail && pending.delete(id)) run.notes.push({ clear: id });
}

/**
 * Tells the script that a call has ended.
 * @param {number} id
 * @param {boolean} fulfilled
 * @param {any} value Or else an error's message and kind.
 * @param {number} output
 * @param {number} all
 */
export function hear(id, fulfilled, value, output, all) {
  const work = pending.get(id);
  if (run.done || !work) return;
  pending.delete(id);
  run.notes.push({ heard: id });
  run.here = work.end;
  run.turn++;
  tokens.output += output;
  tokens.all += all;
  if (fulfilled && value && work.isDetailed) conversations.set(value, id);
  if (fulfilled) work.resolve(value);
  else work.reject(Object.assign(work.origin ?? new Error(), value));
}

/** How many calls, timers aside, have not ended. */
export const unfinished = () => [...pending.values()].filter((it) => it.reject !== fail).length;
