// Defines a script's globals. It does no work itself: it notes what the script asks for and at which
// point (see ops.rs), and the host collects the notes each time that the script comes to a halt.

/**
 * @typedef {{ args: unknown, now: number, seed: [number, number], tokens: number | null }} Setting
 * @typedef {{ high: number, low: number, splits: number, draws: number }} Dice
 * @typedef {{ id: number, dice: Dice }} Point
 * @typedef {(value: any) => void} Settle
 * @typedef {{ end: Point, resolve: Settle, reject: Settle, origin?: Error }} Pending
 * @typedef {(own: { args: unknown, workflow: Function }) => () => Promise<unknown>} Program
 */

/**
 * @param {Setting} setting
 */
(setting) => {
  const { parse, stringify } = JSON;
  const { imul } = Math;
  const globals = /** @type {any} */ (globalThis);
  const EFFORTS = ["low", "medium", "high", "xhigh", "max"];
  const OPTIONS = ["label", "phase", "schema", "model", "effort", "isolation", "agentType"];
  const MOST_NESTED = 64;

  /** @type {object[]} */
  let notes = [];
  /** @type {Point} What the running code follows. */
  let here = { id: 0, dice: { high: setting.seed[0], low: setting.seed[1], splits: 0, draws: 0 } };
  let points = 1;
  /** How many ended calls the script has heard of. */
  let turn = 0;
  let done = false;
  let outputTokens = 0;
  let allTokens = 0;
  /** @type {Map<number, Pending>} */
  const pending = new Map();
  /** @type {[object, unknown, boolean][]} From the host: promise, reason, and whether now handled. */
  const rejections = [];
  /** @type {Map<object, unknown>} */
  const unhandled = new Map();
  /** @type {WeakMap<object, number>} The point at which a gathered promise settled. */
  const settledAt = new WeakMap();
  /** @type {Set<Promise<unknown>>} */
  const emitting = new Set();
  /** @type {Program[]} From the host: the script that was started, and then its children. */
  const programs = [];
  /** @type {{ from: number, text: string, isPath: boolean, resolve: Settle, reject: Settle }[]} */
  const lookups = [];

  // Values

  /**
   * JSON that the host can read: `slice` leaves halves of emoji behind, which are not text.
   * @param {unknown} value
   */
  function toJson(value) {
    const json = stringify(value) ?? "null";
    if (!json.includes("\\ud")) return json;
    return json.replace(/\\(?:ud[89a-f]..|.)/g, (it) => (it.length > 2 ? "\ufffd" : it));
  }

  /** @param {unknown} value */
  function show(value) {
    if (typeof value !== "object" || value === null || value instanceof Error) return String(value);
    try {
      return toJson(value);
    } catch {
      return Object.prototype.toString.call(value);
    }
  }

  /** @param {unknown} value */
  const optional = (value) =>
    value === undefined || value === null || value === "" ? undefined : String(value);

  /** @param {string} json */
  const frozen = (json) => parse(json, (_, value) => Object.freeze(value));

  /**
   * @param {unknown} holds
   * @param {string} message
   */
  function check(holds, message) {
    if (!holds) throw new TypeError(message);
  }

  // Work

  /**
   * @param {object} work
   * @param {Settle} resolve
   * @param {Settle} reject
   * @param {Error} [origin] Gives a rejection the place of the call.
   */
  function start(work, resolve, reject, origin) {
    const id = points++;
    pending.set(id, { end: { id, dice: here.dice }, resolve, reject, origin });
    notes.push({ start: [here.id, id, work] });
    return id;
  }

  /**
   * @param {() => object} describe
   * @param {boolean} [mayThrow] Noting the place of a call is costly, so it is done only then.
   * @returns {Promise<any>}
   */
  function request(describe, mayThrow = true) {
    const origin = mayThrow ? new Error() : undefined;
    return new Promise((resolve, reject) => start(describe(), resolve, reject, origin));
  }

  /**
   * @param {string} prompt
   * @param {AgentOptions | null} [options]
   */
  function agent(prompt, options) {
    return request(
      () => {
        check(typeof prompt === "string", "agent() takes a prompt, which is a string");
        const { label, phase, schema, model, effort, isolation, agentType } = options ?? {};
        check(!effort || EFFORTS.includes(effort), `effort is one of ${EFFORTS}`);
        check(!isolation || isolation === "worktree", "the only isolation is 'worktree'");
        return {
          agent: {
            prompt,
            label: optional(label),
            phase: optional(phase),
            schema: schema ? toJson(schema) : undefined,
            model: optional(model),
            effort: optional(effort),
            type: optional(agentType),
            isolated: Boolean(isolation),
          },
        };
      },
      Boolean(options?.schema || options?.agentType),
    );
  }

  /**
   * @param {Risk} risk
   * @param {unknown} action
   */
  function approve(risk, action) {
    return request(() => {
      check(/^G[0-3]$/.test(risk), "approve() takes a risk, from 'G0' to 'G3', and an action");
      return { approve: [String(risk), toJson(action)] };
    });
  }

  /**
   * @param {string} question
   * @param {object} [schema]
   */
  function ask(question, schema) {
    return request(() => {
      check(typeof question === "string", "ask() takes a question, which is a string");
      return { ask: [question, toJson(schema ?? { type: "string" })] };
    });
  }

  /** @param {unknown} value */
  function emit(value) {
    const json = toJson(value);
    const stored = request(() => ({ emit: json })).then(() => void emitting.delete(stored));
    emitting.add(stored);
  }

  /** @param {unknown[]} parts */
  function log(...parts) {
    notes.push({ log: [here.id, parts.map(show).join(" ")] });
  }

  /** @param {unknown} title */
  function phase(title) {
    notes.push({ phase: [here.id, String(title)] });
  }

  /**
   * @param {Function} callback
   * @param {unknown} [delay]
   * @param {unknown[]} rest
   */
  function setTimeout(callback, delay, ...rest) {
    check(typeof callback === "function", "setTimeout() takes a function");
    const sleep = Math.min(Math.max(Math.ceil(Number(delay)) || 0, 0), 2 ** 40);
    return start({ sleep }, () => callback(...rest), fail);
  }

  /** @param {number} id */
  function clearTimeout(id) {
    if (pending.get(id)?.reject === fail && pending.delete(id)) notes.push({ clear: id });
  }

  // Fan-outs

  /**
   * Runs `work` for each item at a point of its own, and goes on from the join of their ends.
   * @template T, R
   * @param {T[]} items
   * @param {(item: T, index: number) => Promise<R>} work
   * @returns {Promise<R[]>}
   */
  function split(items, work) {
    const outer = here;
    const join = { id: points, dice: outer.dice };
    const { high, low } = outer.dice;
    const nth = ++outer.dice.splits;
    points += items.length + 1;
    notes.push({ split: [outer.id, join.id, items.length] });
    return new Promise((resolve, reject) => {
      const results = new Array(items.length).fill(null);
      const ends = new Array(items.length).fill(0);
      let left = items.length;
      const arrive = () => {
        notes.push({ joined: [join.id, ends] });
        here = join;
      };
      items.forEach((item, index) => {
        const dice = { high: mix(high ^ mix(nth)), low: mix(low + index), splits: 0, draws: 0 };
        here = { id: join.id + 1 + index, dice };
        work(item, index).then(
          (result) => {
            results[index] = result;
            ends[index] = here.id;
            if (--left > 0) return;
            arrive();
            resolve(results);
          },
          (error) => {
            ends[index] = here.id;
            arrive();
            reject(error);
          },
        );
      });
      here = outer;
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
   * @param {string} name
   */
  async function flow(stages, item, index, name) {
    let value = item;
    try {
      for (const stage of stages) {
        const from = here;
        const before = turn;
        value = await stage(value, item, index);
        // With no call in between, it is other items that have moved the point.
        if (turn === before) here = from;
      }
      return value;
    } catch (error) {
      notes.push({ dropped: [here.id, `${name} item ${index}`, describe(error)] });
      return null;
    }
  }

  /**
   * @param {any} value
   * @returns {value is Descriptor}
   */
  const hasGoal = (value) => typeof value?.goal === "string";

  /** @param {Iterable<unknown>} tasks */
  async function parallel(tasks) {
    check(isList(tasks), "parallel() takes an array of functions");
    return await split([...tasks], (task, index) => {
      const run = () => {
        if (typeof task === "function") return task();
        return hasGoal(task) ? agent(task.goal, task) : task;
      };
      return flow([run], task, index, "parallel");
    });
  }

  /**
   * @param {Iterable<unknown>} items
   * @param {any[]} stages
   */
  async function pipeline(items, ...stages) {
    check(isList(items), "pipeline() takes an array of items, and then its stages");
    const functions = stages.map(toStage);
    return await split([...items], (item, index) => flow(functions, item, index, "pipeline"));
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
      return isCall ? agent(value.goal, value) : value;
    };
  }

  // What comes after `Promise.all` follows all of its promises, not only the one that ended last.
  for (const name of /** @type {const} */ (["all", "allSettled", "any", "race"])) {
    const native = /** @type {(values: unknown) => Promise<unknown>} */ (
      Promise[name].bind(Promise)
    );
    globals.Promise[name] = (/** @type {any} */ values) => {
      if (!values?.[Symbol.iterator]) return native(values);
      const promises = Array.from(values, (value) => Promise.resolve(value));
      for (const promise of promises) {
        const note = () => settledAt.has(promise) || settledAt.set(promise, here.id);
        promise.then(note, note);
      }
      const join = { id: points++, dice: here.dice };
      notes.push({ gather: [here.id, join.id] });
      return native(promises).finally(() => {
        notes.push({ joined: [join.id, promises.flatMap((it) => settledAt.get(it) ?? [])] });
        here = join;
      });
    };
  }

  // Scripts

  /**
   * @param {number} index
   * @param {unknown} args
   * @param {number} depth
   */
  async function runScript(index, args, depth) {
    /**
     * @param {any} which
     * @param {unknown} input
     */
    async function workflow(which, input) {
      const isPath = typeof which?.scriptPath === "string";
      check(isPath || typeof which === "string", "workflow() takes a name or { scriptPath }");
      if (depth >= MOST_NESTED)
        throw new RangeError(`workflows are nested over ${MOST_NESTED} deep`);
      const json = toJson(input);
      const results = await split([json], async () => {
        const start = here;
        const text = (isPath ? which.scriptPath : which).toWellFormed();
        const origin = new Error();
        const found = await new Promise((resolve, reject) => {
          const refuse = (/** @type {string} */ message) =>
            reject(Object.assign(origin, { message }));
          lookups.push({ from: index, text, isPath, resolve, reject: refuse });
        });
        here = start;
        if (typeof found === "number") return await runScript(found, frozen(json), depth + 1);
        return await request(() => ({ workflow: [which, json, found] }));
      });
      return results[0];
    }
    return await programs[index]({ args: args ?? undefined, workflow })();
  }

  /** @param {any} error */
  const describe = (error) => ({
    text: show(error),
    stack: String(error?.stack ?? ""),
  });

  /**
   * @param {any} error
   * @param {string} [context]
   */
  function fail(error, context = "") {
    if (done) return;
    done = true;
    const { text, stack } = describe(error);
    const kind = ["rejected", "invalid_output"].find((it) => it === error?.kind) ?? null;
    notes.push({ threw: [{ text: context + text, stack }, kind] });
  }

  function sortRejections() {
    for (const [promise, reason, handled] of rejections.splice(0)) {
      if (handled) unhandled.delete(promise);
      else unhandled.set(promise, reason);
    }
  }

  function failIfUnhandled() {
    sortRejections();
    for (const reason of unhandled.values()) fail(reason, "a rejection was never handled: ");
  }

  async function main() {
    let json;
    try {
      const result = await runScript(0, frozen(stringify(setting.args)), 0);
      const end = here;
      try {
        json = toJson(result);
      } catch (error) {
        return fail(error, "the result is not JSON: ");
      }
      for (const stored of emitting) await stored;
      failIfUnhandled();
      const left = [...pending.values()].filter((it) => it.reject !== fail).length;
      if (left > 0) log(`the script has returned without waiting for ${left} of its calls`);
      if (!done) notes.push({ returned: [end.id, json] });
      done = true;
    } catch (error) {
      for (const stored of emitting) await stored;
      fail(error);
    }
  }

  // Time and chance are the same on every attempt.

  /** @param {number} bits */
  function mix(bits) {
    const first = imul(bits ^ (bits >>> 16), 0x7feb352d);
    const second = imul(first ^ (first >>> 15), 0x846ca68b);
    return (second ^ (second >>> 16)) >>> 0;
  }

  Math.random = () => {
    const { high, low } = here.dice;
    const draw = mix(high + ++here.dice.draws);
    const upper = mix(draw ^ low);
    return (upper * 2 ** 21 + (mix(upper + draw) >>> 11)) / 2 ** 53;
  };

  Date.now = () => setting.now;
  const FixedDate = new Proxy(Date, {
    apply: (target) => new target(setting.now).toString(),
    construct: (target, parts, made) =>
      Reflect.construct(target, parts.length ? parts : [setting.now], made),
  });
  Date.prototype.constructor = FixedDate;

  const total = setting.tokens;
  const remaining = () => (total === null ? Infinity : Math.max(total - allTokens, 0));
  Object.assign(globals, {
    agent,
    parallel,
    pipeline,
    phase,
    log,
    approve,
    ask,
    emit,
    setTimeout,
    clearTimeout,
    Date: FixedDate,
    budget: Object.freeze({ total, spent: () => outputTokens, remaining }),
    console: { log, info: log, warn: log, error: log, debug: log },
  });
  // `Atomics.wait` would block where no limit reaches it.
  delete globals.Atomics;
  delete globals.SharedArrayBuffer;

  // What the host calls.
  return {
    programs,
    rejections,
    lookups,

    begin() {
      main().catch(fail);
    },

    /**
     * @param {number} id
     * @param {boolean} fulfilled
     * @param {string} json The value, or else an error's message and kind.
     * @param {number} output
     * @param {number} all
     */
    hear(id, fulfilled, json, output, all) {
      const work = pending.get(id);
      if (done || !work) return;
      pending.delete(id);
      notes.push({ heard: id });
      here = work.end;
      turn++;
      outputTokens += output;
      allTokens += all;
      const value = parse(json);
      if (fulfilled) work.resolve(value);
      else
        work.reject(
          Object.assign(work.origin ?? new Error(), { message: value[0], kind: value[1] }),
        );
    },

    /**
     * Answers the first of the lookups.
     * @param {boolean} sound
     * @param {number | string} answer A script's index; or else why there is none, or what is wrong.
     */
    found(sound, answer) {
      const lookup = lookups.shift();
      if (sound) lookup?.resolve(answer);
      else lookup?.reject(answer);
    },

    giveUp() {
      failIfUnhandled();
      fail("the script waits for a promise that nothing can settle");
    },

    report() {
      sortRejections();
      const reported = notes;
      notes = [];
      return toJson(reported);
    },
  };
};
