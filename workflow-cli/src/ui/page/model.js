// A run's rows, tied to the sites of its plan, with the sums that the views show.

/** @import { Model, Plan, PlanSite, Row, Site, Steps, Tally } from "./types" */

export const HUES = 6;
/** A script numbers each call anew. Past this many on one level, they share a site. */
const MOST_SITES = 60;

/** @type {Record<string, string>} */
const KINDS = { a: "agent", p: "parallel", q: "pipeline", r: "race", g: "gate", c: "call" };

/** @returns {Tally} */
export function emptyTally() {
  return { done: 0, interrupted: 0, failed: 0, waiting: 0, running: 0, steps: 0, tokens: 0, cost: 0, unpriced: 0 };
}

/** @param {Tally} tally @param {Row} row */
export function add(tally, row) {
  tally[row.state] += 1;
  tally.steps += 1;
  tally.tokens += row.tokens;
  tally.cost += row.cost ?? 0;
  if (row.cost === null && row.tokens > 0) tally.unpriced += 1;
}

/** Whether it has an outcome of its own. An agent or a tool call may have rows under it too. @param {{kind: string}} row */
export function isLeaf({ kind }) {
  return kind === "step" || kind === "tool" || kind === "gate";
}

/** A tool call is part of its agent's step, which has its cost and says if it waits. @param {Row} row */
export function isCounted(row) {
  return row.kind !== "tool";
}

/** What to call a site: its steps know the agent's name, and the plan only the variable's. @param {Site} site */
export function siteLabel(site) {
  return site.shared || site.label || site.kind;
}

/** @param {string} name @param {string} path @returns {Site} */
function newSite(name, path) {
  const kind = KINDS[name.charAt(name.lastIndexOf("~") + 1)] ?? "call";
  const [levels, tools] = [[], new Map()];
  return { name, path, kind, label: "", line: 0, levels, tools, tally: emptyTally(), shared: null, hue: 0 };
}

/** @param {Site} agent @param {string} name @returns {Site} */
function siteOfTool(agent, name) {
  const site = agent.tools.get(name) ?? { ...newSite(name, `${agent.path}/t/${name}`), kind: "tool", label: name };
  agent.tools.set(name, site);
  return site;
}

/** @param {Site} parent @param {number} branch @param {string} name */
function siteUnder(parent, branch, name) {
  parent.levels[branch] ??= new Map();
  const level = parent.levels[branch];
  const known = level.get(name);
  if (known) return known;
  const key = name.includes("~") && level.size >= MOST_SITES ? "…" : name;
  const site = level.get(key) ?? newSite(key, `${parent.path}/${branch}/${key}`);
  level.set(key, site);
  return site;
}

/** @param {Site} parent @param {PlanSite[][]} levels */
function plant(parent, levels) {
  levels.forEach((sites, branch) => {
    parent.levels[branch] = new Map();
    for (const { kind, number, label, line, branches } of sites) {
      const letter = Object.keys(KINDS).find((it) => KINDS[it] === kind);
      plant(Object.assign(siteUnder(parent, branch, `${letter}${number}`), { label, line }), branches);
    }
  });
}

/** @param {Site} around @param {string} name @param {number} branch */
function siteOf(around, name, branch) {
  // Only the branches of a tuple have code of their own.
  return siteUnder(around, branch < around.levels.length ? branch : 0, name);
}

/** @param {Site} site @returns {Site[]} */
function stagesOf(site) {
  const inner = [...site.levels, site.tools].flatMap((level) => [...level.values()].flatMap(stagesOf));
  return site.tally.steps > 0 && site.kind !== "gate" ? [site, ...inner] : inner;
}

/** @param {Model} model @param {Row} row */
function count(model, row) {
  const { site, phase, start, end } = row;
  model.leaves.push(row);
  if (!isCounted(row)) return;
  add(model.tally, row);
  add(site.tally, row);
  site.shared = site.shared === null || site.shared === row.label ? row.label : "";
  if (row.kind === "gate") return;
  const span = model.phases.get(phase) ?? { ...emptyTally(), start, end };
  if (span.steps === 0) model.phases.set(phase, span);
  add(span, row);
  stretch(span, row);
  if (!row.reused) {
    model.fresh.tokens += row.tokens;
    model.fresh.cost += row.cost ?? 0;
  }
}

/** @param {{start: number, end: number}} span @param {Row} row */
function stretch(span, row) {
  span.start = Math.min(span.start, row.start);
  span.end = Math.max(span.end, row.end);
}

/** @param {Steps} steps @param {Plan | null} plan @returns {Model} */
export function buildModel([, epoch, texts, wire], plan) {
  const root = newSite("", "");
  plant(root, [plan?.sites ?? []]);
  /** @type {Model} */
  const model = {
    rows: [],
    leaves: [],
    root,
    stages: [],
    tally: emptyTally(),
    phases: new Map(),
    fresh: { tokens: 0, cost: 0 },
  };
  /** @type {Row[]} */
  const path = [];
  for (const sent of wire) {
    const [key, depth, kind, state, label, phase, by, error, at, micros, tokens, cost, width, reused, note, place] =
      sent;
    const parent = path[depth - 1] ?? null;
    const timed = at !== null && isLeaf({ kind });
    const start = timed ? epoch + at / 1000 : Infinity;
    const goesOn = state === "running" || (state === "waiting" && kind === "gate");
    const [around, name] = [parent?.site ?? root, texts[place[0]] ?? ""];
    /** @type {Row} */
    const row = {
      key,
      index: model.rows.length,
      after: model.rows.length + 1,
      children: 0,
      parent,
      depth,
      kind,
      state,
      label: texts[label] ?? "",
      phase: texts[phase] ?? "",
      model: texts[by] ?? "",
      error: texts[error] ?? "",
      start,
      end: timed ? (goesOn ? Infinity : start + micros / 1000) : -Infinity,
      tokens,
      cost,
      width,
      reused: reused === 1,
      note: texts[note] ?? "",
      site: kind === "branch" ? around : kind === "tool" ? siteOfTool(around, name) : siteOf(around, name, place[1]),
    };
    path[depth] = row;
    if (parent) parent.children += 1;
    model.rows.push(row);
    if (isLeaf(row)) count(model, row);
    for (let group = parent; group; group = group.parent) {
      group.after = row.after;
      if (!isLeaf(group)) stretch(group, row);
    }
  }
  model.stages = stagesOf(root);
  model.stages.forEach((site, index) => {
    site.hue = index % HUES;
  });
  return model;
}
