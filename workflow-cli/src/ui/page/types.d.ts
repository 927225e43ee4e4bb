/** What the server sends, and the page's own model of a run. */

export type Time = { secs_since_epoch: number; nanos_since_epoch: number };
export type Failure = { kind: string; message: string };
export type Spend = { agents: number; tokens: number; usd: number };
export type State = "done" | "interrupted" | "failed" | "waiting" | "running";
export type Kind = "fan_out" | "branch" | "call" | "step" | "tool" | "gate";

export type Run = {
  id: string;
  workflow: string;
  state: string;
  created: Time;
  updated: Time;
  wakes: Time | null;
  charged_to: string | null;
  budget: { [Axis in keyof Spend]: number | null };
  forked_from: string | null;
  summary: { spent: Spend; written_off: Spend; saved: Spend; replayed: number; error: Failure | null };
};

export type Task = {
  state: string;
  status: {
    task: string;
    attempts: number;
    spent: Spend;
    work: { base: string; commit: string; files: string[] } | null;
    note: string;
    answer?: string;
    published: string[];
    drift: string[];
  };
};

/** `task` is the supervised task whose work it asks about. */
export type Question = { run: string; id: number; key: string; deadline: Time | null; task?: string } & (
  | { kind: "approval"; risk: "G0" | "G1" | "G2" | "G3"; action: unknown; may_repeat?: true }
  | { kind: "answer"; question: string; schema: Record<string, unknown> }
  | { kind: "message"; name: string }
  | { kind: "rerun"; label: string; why: string; earlier_key: string }
  | { kind: "in_doubt"; label: string; once: string | null; cause: string }
);

/** `questions` are the first few of all that it is `asking`. */
export type Status = { run: Run; questions: Question[]; asking: number; resumable: boolean; advice: Advice[] };
/** A command, and what it is for. */
export type Advice = { purpose: string; command: string };
export type Listing = { runs: Run[]; asking: [run: string, questions: number][] };
export type Log = { earlier: number; lines: [key: string, text: string][] };

export type PlanSite = { kind: string; number: number; label: string; line: number; branches: PlanSite[][] };
export type Plan = { name: string; doc: string; file: string; sites: PlanSite[] };

/** Texts are positions in `texts`. Times are microseconds after `epoch`, which is in milliseconds. */
export type Steps = [
  version: string,
  epoch: number,
  texts: string[],
  rows: [
    key: string,
    depth: number,
    kind: Kind,
    state: State,
    label: number,
    phase: number,
    model: number,
    error: number,
    started: number | null,
    duration: number,
    tokens: number,
    cost: number | null,
    width: number,
    reused: 0 | 1,
    note: number,
    /** Its site's name, and the index of the branch that it is in. */
    place: [site: number, branch: number],
  ][],
];

export type Reply = {
  text: string;
  transcript: unknown;
};

export type Detail = {
  key: string;
  state: State;
  label: string | null;
  phase: string | null;
  origin: string | null;
  why: string | null;
  kept: boolean;
  kept_by: string | null;
  tries: number;
  repairs: number;
  started: Time | null;
  duration: { secs: number; nanos: number } | null;
  tokens: number;
  cost: number | null;
  model: string | null;
  error: Failure | null;
  changes: { files: string[]; commit: string } | null;
  question: Question | null;
  decision: { decision: unknown; by: string } | null;
  turns: number;
  went_on: boolean;
  /** Of an agent that has recorded turns and has no outcome. */
  agent: { call: string | null; directory: string | null; cursor: number | null } | null;
  /** What it has written since its last turn. */
  text: string | null;
  output: unknown;
  logs: string[];
  /** Until the step ends, it has only the reply's transcript. */
  exchange: {
    agent?: { instructions: string; tools: string[] };
    goal: string;
    attachments: unknown[];
    cwd: string | null;
    schema: unknown;
    repairs?: { reply: Reply; message: string }[];
    reply: Reply | null;
  } | null;
};

export type Tally = Record<State, number> & { steps: number; tokens: number; cost: number; unpriced: number };

/** A place in the code, with what happened there in every branch and visit. */
export type Site = {
  name: string;
  /** `name`, after those of the sites around it. */
  path: string;
  kind: string;
  label: string;
  line: number;
  /** One for a call or a fan-out over items, and one for each branch of a tuple. */
  levels: Map<string, Site>[];
  tally: Tally;
  /** Of an agent: the sites of its tools, which are no part of the plan. */
  tools: Map<string, Site>;
  /** The label that all its steps have, or "" if they differ. */
  shared: string | null;
  /** Its colour in the timeline, once it has a step. */
  hue: number;
};

/** Times are milliseconds since 1970. What is still going on ends at `Infinity`. */
export type Row = {
  key: string;
  index: number;
  /** The index after the last row under it. */
  after: number;
  children: number;
  parent: Row | null;
  depth: number;
  kind: Kind;
  state: State;
  label: string;
  phase: string;
  model: string;
  error: string;
  start: number;
  end: number;
  tokens: number;
  cost: number | null;
  width: number;
  reused: boolean;
  /** "kept" or "Kept by NAME", if it is; or the turn and the call that an agent is at. */
  note: string;
  site: Site;
};

export type Model = {
  rows: Row[];
  /** The rows that are steps, tool calls or gates. */
  leaves: Row[];
  root: Site;
  /** The sites that have steps, in the order of the code. */
  stages: Site[];
  tally: Tally;
  phases: Map<string, Tally & { start: number; end: number }>;
  /** What the latest attempt's steps have cost. */
  fresh: { tokens: number; cost: number };
};

/** Where the page is, as its address says. */
export type Route = { run: string; view: string; step: string; state: string; site: string };
