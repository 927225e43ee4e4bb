// One step in full: its answer, request, transcript and diff.

import { get, messageOf } from "./api.js";
import { patchOf } from "./diff.js";
import { block, byId, fill, h, mark, SHOWN, update } from "./dom.js";
import { count, date, duration, number, usd, words } from "./format.js";
import { asked } from "./questions.js";
import { go } from "./route.js";

/** @import { Child } from "./dom.js" */
/** @import { Detail, Row } from "./types" */

const drawer = byId("step");
/** What changes while a step runs, and what changes only with its turns. */
const [head, rest] = [h("div"), h("div")];
drawer.append(head, rest);
/** What is shown or being fetched. */
let showing = "";
let isFetching = false;
/** The step in the drawer, and if it has not ended the cursor of its last turn. @type {{name: string, turn?: number}} */
let drawn = { name: "" };

export function closeStep() {
  if (drawer.contains(document.activeElement)) byId("rows").focus();
  go({ step: "" });
}

/** @param {string} title @param {Child[]} body */
function section(title, ...body) {
  return body.some(Boolean) && h("section", "", h("h3", "", title), ...body);
}

/** @param {string} title @param {unknown} value @param {boolean} open */
function part(title, value, open = true) {
  const empty = value === null || value === undefined || value === "" || (Array.isArray(value) && !value.length);
  return !empty && h("details", { open: open || undefined }, h("summary", "", title), block(value));
}

/** @param {Detail} step */
function facts(step) {
  const { state, origin, why, kept, kept_by: by, model, phase, started, duration: took, tokens, cost } = step;
  const again = why && why !== "new" && `${step.went_on ? "went on" : "ran again"}: ${words(why)}`;
  const from = origin === "replayed" ? "replayed" : origin === "earlier" ? "from an earlier attempt" : again;
  const keeper = kept && (by ? `Kept by ${by}` : "kept");
  const all = {
    State: [state, keeper || from].filter(Boolean).join(", "),
    [step.agent ? "Turn" : "Turns"]: step.turns > 0 && number(step.turns),
    At: step.agent?.call,
    Directory: step.agent?.directory,
    Tries: step.tries > 1 && number(step.tries),
    Repairs: step.repairs > 0 && number(step.repairs),
    Model: model,
    Phase: phase,
    Started: started && date(started),
    Time: state !== "running" && took && duration(took.secs * 1000 + took.nanos / 1e6),
    Tokens: tokens > 0 && number(tokens),
    Cost: cost !== null && usd(cost),
  };
  const known = Object.entries(all).filter(([, value]) => value);
  return h("dl", "", ...known.flatMap(([name, value]) => [h("dt", "", name), h("dd", "", value)]));
}

/** An executor's transcript is any JSON. Ours are lists of turns. @param {unknown} transcript */
function turns(transcript) {
  if (!Array.isArray(transcript)) return [part("Exchange", transcript)];
  return transcript.map((turn) => {
    if (typeof turn?.role !== "string" || typeof turn.text !== "string") return block(turn);
    const title = [turn.role, turn.name, turn.arguments && JSON.stringify(turn.arguments)];
    return part(title.filter(Boolean).join(" "), turn.text || "(empty)", turn.text.length < 600);
  });
}

/** @param {string} run @param {Detail} step */
async function diff(run, { key, changes }) {
  if (!changes) return false;
  if (changes.files.length === 0) return section("Diff", h("p", "muted", "It changed no file."));
  const patch = await patchOf(run, key);
  return section(`Diff · ${count(changes.files.length, "file")} · ${changes.commit.slice(0, 10)}`, ...patch);
}

/** @param {string} run @param {string} key @param {number} [known] the turn whose transcript is shown */
async function read(run, key, known) {
  /** @type {Detail} */
  const step = await get("step", { run, key, known: String(known ?? "") });
  const turn = step.agent?.cursor ?? undefined;
  const isKnown = turn !== undefined && turn === known;
  const later = step.state === "running" && h("p", "muted", "Its request and answer are stored when it ends.");
  return { turn, head: [facts(step), later, writing(step)], rest: isKnown ? null : await body(run, step) };
}

/** @param {string} run @param {Detail} step @returns {Promise<Child[]>} */
async function body(run, step) {
  const { exchange, error, question, decision, output } = step;
  const repairs = exchange?.repairs?.flatMap(({ reply, message }) => [
    ...turns(reply.transcript),
    part("An answer that did not fit", reply.text),
    part("Repair", message),
  ]);
  const [title, subject] = question ? asked(question) : [];
  return [
    error && section(`Error · ${words(error.kind)}`, h("div", "why", block(error.message))),
    section("Question", title && h("p", "", title), subject),
    decision && section(`Decision${decision.by && ` by ${decision.by}`}`, block(decision.decision ?? "None in time")),
    output !== null && section("Answer", block(output)),
    output === null && section("Last reply", exchange?.reply?.text && block(exchange.reply.text)),
    await diff(run, step),
    exchange?.agent &&
      section(
        "Request",
        part("Goal", exchange.goal),
        part("Instructions", exchange.agent.instructions),
        part("Tools", exchange.agent.tools.join(", ")),
        part("Attachments", exchange.attachments),
        part("Directory", exchange.cwd, false),
        part("Schema", exchange.schema, false),
      ),
    section("Transcript", ...(repairs ?? []), ...turns(exchange?.reply?.transcript)),
    section("Log", step.logs.length > 0 && block(step.logs.join("\n"))),
  ];
}

/** The end of what an agent is writing, or was. @param {Detail} step */
function writing({ text }) {
  return text && section("Text so far", block(text.length > SHOWN ? `…${text.slice(1 - SHOWN)}` : text));
}

/** @param {string} run @param {Row | undefined} row */
export async function showStep(run, row) {
  const name = row ? [run, row.key].join("\n") : "";
  const wanted = row ? [name, row.state, row.start, row.reused, row.note, row.tokens].join("\n") : "";
  if (wanted === showing && (row?.state !== "running" || isFetching)) return;
  const known = drawn.name === name && wanted === showing ? drawn.turn : undefined;
  [showing, drawer.hidden] = [wanted, !row];
  if (!row) {
    drawn = { name };
    return;
  }
  isFetching = true;
  const parts = await read(run, row.key, known).catch((error) => ({
    turn: undefined,
    head: [h("p", "why", messageOf(error))],
    rest: [],
  }));
  if (wanted !== showing) return;
  isFetching = false;
  const close = h("button", { type: "button", class: "close", "aria-label": "Close", click: closeStep }, "×");
  const title = h("div", "title", mark(row.state), h("h2", "", row.label || row.kind), close);
  // What an agent adds as it works must move neither the reader nor what they have opened.
  const isNew = drawn.name !== name;
  update(head, title, h("p", "key", row.key), ...parts.head);
  if (parts.rest) (isNew || parts.turn === undefined ? fill : update)(rest, ...parts.rest);
  if (isNew) drawer.scrollTop = 0;
  drawn = { name, turn: parts.turn };
}
