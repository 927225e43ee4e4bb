// The globals of a workflow script. `docs/scripts.md` has their whole contracts.

/** What `export const meta` holds. It must be a plain literal, and come first in the file. */
interface Meta {
  /** The name that the script's runs are stored under. */
  name: string;
  description: string;
  whenToUse?: string;
  phases?: (string | { title: string; detail?: string; model?: string })[];
}

/** A JSON Schema. */
type Schema = object;

interface AgentOptions {
  /** Names the call in progress and reports. It is not part of the request. */
  label?: string;
  /** Puts the call in another phase than the current one. */
  phase?: string;
  /** Asks for JSON that fits this, in place of text. */
  schema?: Schema;
  /** A model such as `openai/gpt-6.1-terra`, or an alias such as `sonnet`. */
  model?: string;
  /** Models that take over, in order, while that one is down. They are not part of the request. */
  fallback?: string | string[];
  effort?: "low" | "medium" | "high" | "xhigh" | "max";
  /** Gives the agent a git worktree of its own. */
  isolation?: "worktree";
  /** `general-purpose`, `Explore`, `Plan`, an agent in `.claude/agents/`, or `plugin:name`. */
  agentType?: string;
  /** Tools that the agent must not have, such as `Bash`. If that cannot be kept, the call throws. */
  disallowedTools?: readonly string[];
  /** The only commands that its shell may run, such as `Bash(git log:*)`. The same holds. */
  bashCommandClamp?: readonly string[];
  /** Tries a call that fails up to this many more times, after growing pauses. */
  retries?: number;
  /** Gives a `Detailed` in place of the bare answer. */
  detailed?: boolean;
  /** Sends the prompt as the next message of that call's conversation. `null` throws. */
  continuing?: Detailed<unknown>;
  /** Starts from a conversation that the script has kept. It is part of the request. */
  history?: readonly Message[];
}

interface ShellOptions {
  /** Lets it change files and use the network. The run needs `--allow-writes`. */
  writes?: boolean;
  /** With `writes`: it happens once for this key. If it is cut off, a person says what happened. */
  once?: string | number;
  cwd?: string;
  label?: string;
  /** Ten minutes unless set. Past it the call throws, with the `kind` "timeout". */
  timeoutMs?: number;
}

interface Message {
  role: "user" | "assistant";
  content: string;
}

/** An answer that later calls can continue. Pass on the object itself, and not a copy. */
interface Detailed<T = string> {
  value: T;
  /** The model that answered. */
  model: string | null;
  tokens: number;
  /** In dollars, if the model has a price. */
  cost: number | null;
}

/** An agent call as data. */
interface Descriptor extends AgentOptions {
  goal: string;
}

/** G0 only reads and G1 is local. G2 changes shared state, and G3 cannot be undone. */
type Risk = "G0" | "G1" | "G2" | "G3";

type Stage<Previous, Item, Next> = (
  previous: Previous,
  item: Item,
  index: number,
) => Next | Promise<Next>;

/** Like the two forms below, with an answer that later calls can continue. */
declare function agent<T = any>(
  prompt: string,
  options: AgentOptions & { detailed: true; schema: Schema },
): Promise<Detailed<T> | null>;
declare function agent(
  prompt: string,
  options: AgentOptions & { detailed: true },
): Promise<Detailed | null>;
/** Asks for a value that fits a schema. Gives `null` if the call fails; throws if none fits. */
declare function agent<T = any>(
  prompt: string,
  options: AgentOptions & { schema: Schema },
): Promise<T | null>;
/** Asks for text. Gives `null` if the call fails. */
declare function agent(prompt: string, options?: AgentOptions): Promise<string | null>;

/** Runs a command line in the sandbox, as a recorded step. A command that fails is a result. */
declare function sh(
  line: string,
  options?: ShellOptions,
): Promise<{ status: number; output: string }>;

/** Runs all tasks and gives their results in order. One that throws gives `null`. */
declare function parallel<T>(tasks: Iterable<() => T | Promise<T>>): Promise<(T | null)[]>;
declare function parallel(tasks: Iterable<Descriptor | (() => unknown)>): Promise<any[]>;

/** Passes each item through the stages on its own. An item whose stage throws gives `null`. */
declare function pipeline<I, A>(items: Iterable<I>, a: Stage<I, I, A>): Promise<(A | null)[]>;
declare function pipeline<I, A, B>(
  items: Iterable<I>,
  a: Stage<I, I, A>,
  b: Stage<A, I, B>,
): Promise<(B | null)[]>;
declare function pipeline<I, A, B, C>(
  items: Iterable<I>,
  a: Stage<I, I, A>,
  b: Stage<A, I, B>,
  c: Stage<B, I, C>,
): Promise<(C | null)[]>;
declare function pipeline<I>(
  items: Iterable<I>,
  ...stages: (Stage<any, I, unknown> | Descriptor)[]
): Promise<any[]>;

/** Runs another script, or a workflow of the host program, under the same limits and budget. */
declare function workflow<T = any>(
  which: string | { scriptPath: string },
  args?: unknown,
): Promise<T>;

/** Gives the action back once it is allowed. Throws if a person rejects it. */
declare function approve<A>(risk: Risk, action: A): Promise<A>;

/** Asks a person for a value that fits the schema, or for text. */
declare function ask<T = any>(question: string, schema?: Schema): Promise<T>;

/** The oldest message that the run was sent under this name. A timeout throws, with the `kind` "timeout". */
declare function receive<T = any>(name: string, options?: { timeoutMs?: number }): Promise<T>;

/** After an edit: whether to take the new way here. False for a run that had passed this place. */
declare function patched(name: string): Promise<boolean>;

/** Publishes a partial result, once however often the run is resumed. */
declare function emit(value: unknown): void;

/** Names the part of the work that the following calls belong to. */
declare function phase(title: string): void;

/** Reports progress. */
declare function log(...parts: unknown[]): void;

/** The run's input, which is read-only, or `undefined`. */
declare const args: any;

declare const budget: {
  /** The run's cap on tokens, or `null`. */
  readonly total: number | null;
  /** The output tokens of the calls that have ended. */
  spent(): number;
  /** The most output that the cap, which counts input too, still allows; or `Infinity`. */
  remaining(): number;
};

declare const console: Record<"log" | "info" | "warn" | "error" | "debug", typeof log>;

/** Its deadline is stored, so a resume waits only for the rest. */
declare function setTimeout<A extends unknown[]>(
  callback: (...rest: A) => void,
  milliseconds?: number,
  ...rest: A
): number;
declare function clearTimeout(timer: number | undefined): void;
