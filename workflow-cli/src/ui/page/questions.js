// What waits for a person. A card is made once for its question, and decides only that one.

import { messageOf, post } from "./api.js";
import { patchOf } from "./diff.js";
import { block, byId, fill, h, toast } from "./dom.js";
import { count, date, words } from "./format.js";

/** @import { Question, Status } from "./types" */

/** Milliseconds in which cards ignore clicks after they move, so that none lands on one unread. */
const SETTLE = 600;
const RISKS = {
  G0: "It only reads.",
  G1: "It changes only local things.",
  G2: "It changes shared state.",
  G3: "It touches production or cannot be undone.",
};

const [section, more] = [byId("questions"), h("p", "muted")];
/** @type {Map<string, HTMLElement>} */
const cards = new Map();
let settling = 0;

function unsettle() {
  /** @param {string} value */
  const disable = (value) => {
    for (const button of section.querySelectorAll(".actions > button")) button.ariaDisabled = value;
  };
  disable("true");
  clearTimeout(settling);
  settling = setTimeout(() => disable("false"), SETTLE);
}

/** @param {{label: string, why: string, earlier_key: string}} question @returns {[string, HTMLElement]} */
function rerun({ label, why, earlier_key: earlier }) {
  switch (why) {
    case "effect_not_reached":
    case "other_effect":
      return [`Run ${label} too?`, block(`It is new, and the run has not come to its recorded effect at ${earlier}.`)];
    case "item_changed":
      return [`Run ${label} too?`, block(`It is new, and what may be another item had its effect at ${earlier}.`)];
    case "other_run":
      return [`Run ${label} again?`, block(`The unfinished run ${earlier} has the same input, and has performed it.`)];
    default:
      return [`Run ${label} again?`, block(`It is in the run's past, but since then: ${words(why)}.`)];
  }
}

/** What is asked, as a title and the exact subject. @param {Question} question @returns {[string, HTMLElement]} */
export function asked(question) {
  switch (question.kind) {
    case "approval": {
      const again = question.may_repeat ? " It was approved before and may have been carried out." : "";
      return [`Approve this ${question.risk} action? ${RISKS[question.risk]}${again}`, block(question.action)];
    }
    case "answer": {
      const { $schema: _, title: __, ...schema } = question.schema;
      return [question.question, h("pre", "", `The answer must fit ${JSON.stringify(schema)}`)];
    }
    case "message":
      return ["It waits for a message", block(question.name)];
    case "rerun":
      return rerun(question);
    case "in_doubt":
      return [`Did ${question.label}${question.once ? ` for ${question.once}` : ""} happen?`, block(question.cause)];
  }
}

/** The text as JSON, untouched, so that no number is rounded. @param {string} text */
function json(text) {
  try {
    JSON.parse(text);
  } catch {
    throw new Error('That is not JSON. Write text in "quotes".');
  }
  return text;
}

/** The field's hint, and each button with the JSON of its decision.
 * @param {Question} question @returns {[string, Record<string, (typed: string) => string>]} */
function choices(question) {
  /** @param {string} typed */
  const reject = (typed) => JSON.stringify({ reject: typed });
  /** @param {string} typed */
  const answer = (typed) => `{"answer":${json(typed)}}`;
  /** `supervise` knows the request by how the reason begins. @param {string} typed */
  const sendBack = (typed) => {
    if (!typed.trim()) throw new Error("Say what the worker is to change.");
    return reject(`changes requested: ${typed}`);
  };
  const [approve, keep, redo] = [() => '"approve"', () => '"keep"', () => '"redo"'];
  switch (question.kind) {
    case "approval":
      return question.task
        ? ["What to change, or why you reject it", { Approve: approve, "Request changes": sendBack, Reject: reject }]
        : ["Reason, if you reject it", { Approve: approve, Reject: reject }];
    case "answer":
      return question.schema.type === "string"
        ? ["Your answer", { Answer: (typed) => answer(JSON.stringify(typed)), Reject: reject }]
        : ["Your answer, as JSON", { Answer: answer, Reject: reject }];
    case "message":
      return ["A value in its place, as JSON", { Answer: answer, Reject: reject }];
    case "rerun":
      // The result of another item, or of another kind of step, cannot be this one's.
      if (["item_changed", "other_effect"].includes(question.why)) return ["", { "Run it": redo }];
      return question.why === "effect_not_reached"
        ? ["", { "Take that effect for it": keep, "Run it": redo }]
        : ["", { "Keep its result": keep, "Run it again": redo }];
    case "in_doubt":
      return [
        "Its result as JSON, if it has one; or why it did not happen",
        {
          "It happened": (typed) => (typed.trim() ? answer(typed) : keep()),
          "It did not happen": reject,
          "Run it again": redo,
        },
      ];
  }
}

/** @param {Question} question @param {() => void} decided */
function card(question, decided) {
  const [[title, subject], [hint, decisions]] = [asked(question), choices(question)];
  const input = h("textarea", { rows: 1, placeholder: hint, "aria-label": hint });
  const problem = h("p", { class: "why", role: "alert" });
  let sending = false;
  const buttons = Object.entries(decisions).map(([label, decision], index) => {
    /** @param {Event} event */
    const click = async ({ currentTarget }) => {
      if (sending || /** @type {Element} */ (currentTarget).ariaDisabled === "true") return;
      sending = true;
      try {
        const verdict = `{"question":${question.id},"decision":${decision(input.value)}}`;
        await post("decide", { run: question.run, key: question.key }, verdict);
        toast(`${label}: recorded for ${question.key}`);
      } catch (error) {
        fill(problem, messageOf(error));
        toast(messageOf(error));
        sending = false;
      }
      decided();
    };
    return h("button", { type: "button", class: index === 0 ? "primary" : undefined, click }, label);
  });
  const deadline = question.deadline && ` · decide by ${date(question.deadline)}`;
  const patch = question.task && h("div", "proposed");
  if (patch) patchOf(question.run, question.key).then((files) => fill(patch, ...files));
  return h(
    "article",
    { class: "question", tabindex: -1 },
    h("div", "asked", h("h2", "", title), subject),
    patch,
    h(
      "div",
      "reply",
      h("span", "key", question.key, deadline),
      hint && input,
      h("div", "actions", ...buttons),
      problem,
    ),
  );
}

/** @param {Status} status @param {() => void} decided */
export function showQuestions({ questions, asking }, decided) {
  const wanted = new Map(questions.map((it) => [JSON.stringify(it), it]));
  const hadFocus = section.contains(document.activeElement);
  let moved = section.hidden;
  for (const [identity, element] of cards) {
    if (wanted.has(identity)) continue;
    element.remove();
    cards.delete(identity);
    moved = true;
  }
  if (!more.isConnected) section.append(more);
  for (const [identity, question] of wanted) {
    if (cards.has(identity)) continue;
    const element = card(question, decided);
    cards.set(identity, element);
    more.before(element);
  }
  if (moved) unsettle();
  const rest = asking - wanted.size;
  fill(more, rest > 0 && `${count(rest, "more question")} after these`);
  section.hidden = questions.length === 0;
  if (hadFocus && !section.contains(document.activeElement)) {
    (cards.values().next().value ?? byId("rows")).focus();
  }
}
