// The workflow as a graph: the plan stored with the run, and whatever else its keys show.

import { h, mark } from "./dom.js";
import { count, number, usd } from "./format.js";
import { siteLabel } from "./model.js";
import { link } from "./route.js";

/** @import { Model, Plan, Site, State } from "./types" */

/** @type {State[]} */
const STATES = ["running", "waiting", "failed", "interrupted", "done"];

/** @param {Site} site */
function caption({ kind, name, line }) {
  return h("span", "key", [kind, name, line && `line ${line}`].filter(Boolean).join(" · "));
}

/** @param {Site} site */
function leaf(site) {
  const { tally } = site;
  const states = STATES.filter((state) => tally[state] > 0);
  const counts = states.map((state) => h("span", "count", mark(state), number(tally[state])));
  const classes = `node ${site.kind} ${tally.steps ? `hue-${site.hue}` : "unreached"}`;
  return h(
    tally.steps ? "a" : "div",
    { class: classes, href: tally.steps ? link({ view: "", state: "", site: site.path }) : undefined },
    h("strong", { title: site.label }, siteLabel(site)),
    caption(site),
    h(
      "span",
      "counts",
      ...counts,
      tally.steps === 0 && h("span", "muted", "no steps"),
      tally.cost > 0 && h("span", "muted", usd(tally.cost)),
    ),
  );
}

/** A level runs down the page at first, and across inside each group. @param {Map<string, Site>} level
 * @param {boolean} across @returns {HTMLElement} */
function flow(level, across) {
  const nodes = [...level.values()].map((site) => {
    if (site.levels.length === 0) return h("li", "", leaf(site));
    const title = h("div", "title", h("strong", "", site.label), caption(site));
    const levels = site.levels.map((inner) => flow(inner, !across));
    return h("li", "", h("div", `group ${site.kind}`, title, h("div", "levels", ...levels)));
  });
  return h("ol", across ? "flow across" : "flow", ...nodes);
}

/** @param {Model} model @param {Plan | null} plan */
export function planView({ root, tally }, plan) {
  const about = plan
    ? [h("span", "", plan.doc.trim().split("\n\n")[0]), h("span", "key", plan.file)]
    : [`This workflow finds its steps as it runs. This graph is of its ${count(tally.steps, "step")} so far.`];
  return [h("p", "plan-about", ...about), h("div", "graph", ...root.levels.map((level) => flow(level, false)))];
}
