// A run at a glance: its state, its counts, its bill, and what to do next.

import { byId, h, update } from "./dom.js";
import { ago, date, duration, millis, number, tokens, usd } from "./format.js";
import { link, route } from "./route.js";

/** @import { Model, State, Status } from "./types" */

/** @type {State[]} */
const STATES = ["running", "waiting", "failed", "interrupted", "done"];

/** @param {string} state */
export function isOwned(state) {
  return state === "running" || state === "pending";
}

/** A count that filters the timeline. @param {State} state @param {number} steps */
function counter(state, steps) {
  const chosen = route().state === state;
  const attributes = {
    class: `stat ${steps ? state : "none"}`,
    href: link({ view: "", site: "", state: chosen ? "" : state }),
    "aria-current": chosen,
    "data-state": state,
  };
  const sign = h("span", { class: `mark ${state}`, "aria-hidden": true });
  return h("a", attributes, h("span", "caption", sign, state), h("strong", "", number(steps)));
}

/** @param {string} title @param {number} used @param {number | null} cap @param {(n: number) => string} format */
function gauge(title, used, cap, format) {
  const share = cap === null ? 0 : Math.min(used / cap || 0, 1);
  return h(
    "div",
    "stat",
    h("span", "caption", title),
    h("strong", "", format(used), cap !== null && h("small", "", ` of ${format(cap)}`)),
    cap !== null && h("span", share > 0.9 ? "meter low" : "meter", h("i", { style: `width:${share * 100}%` })),
  );
}

/** @param {Status} status */
function next({ run: { state, summary, workflow }, questions, resumable, advice }) {
  if (advice.length === 0 || (state === "waiting" && questions.length > 0 && !summary.error)) return [];
  const reason = (state === "failed" || state === "waiting") && summary.error;
  const why = reason && h("p", "why", reason.kind === "halted" ? `Halted: ${reason.message}` : reason.message);
  if (!resumable) return [why, h("p", "", `To go on: resume it with the program that defines ${workflow}.`)];
  return [why, ...advice.map(({ purpose, command }) => h("p", "", `${purpose}: `, h("code", "", command)))];
}

/** @param {Status} status @param {Model} model */
export function showHeader(status, { tally, fresh }) {
  const { id, state, workflow, created, updated, wakes, budget, forked_from: parent, summary } = status.run;
  document.title = `${status.asking ? `(${status.asking}) ` : ""}${id} · ${state}`;
  update(byId("title"), id);
  update(byId("state"), h("span", `pill ${state}`, state));
  const about = [workflow, `started ${ago(created)}`, parent && `forked from ${parent}`];
  if (status.run.charged_to) about.push(`charged to ${status.run.charged_to}`);
  if (wakes) about.push(`wakes ${date(wakes)}`);
  update(byId("about"), h("span", { title: date(created) }, about.filter(Boolean).join(" · ")));
  byId("stop").hidden = !isOwned(state) && state !== "waiting" && state !== "interrupted";

  // The stored summary of a run that is running or was killed lags behind its steps. Any other is
  // exact, whereas a step of a fork may have the cost of turns that the original paid for.
  const { spent } = summary;
  const least = isOwned(state) || state === "interrupted" ? fresh : { cost: 0, tokens: 0 };
  update(
    byId("figures"),
    ...STATES.map((it) => (it !== "interrupted" || tally[it] > 0) && counter(it, tally[it])),
    gauge("spent", Math.max(spent.usd, least.cost), budget.usd, usd),
    gauge("tokens", Math.max(spent.tokens, least.tokens), budget.tokens, tokens),
    budget.agents !== null && gauge("agents", spent.agents, budget.agents, number),
    gauge("elapsed", (isOwned(state) ? Date.now() : millis(updated)) - millis(created), null, duration),
  );
  const advice = next(status);
  byId("next").hidden = advice.length === 0;
  update(byId("next"), ...advice);
}
