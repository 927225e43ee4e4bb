// Where the money went.

import { h } from "./dom.js";
import { count, number, tokens, usd } from "./format.js";
import { add, emptyTally, isCounted, siteLabel } from "./model.js";

/** @import { Model, Row, Run, Tally } from "./types" */

const MOST_ROWS = 50;

/** @param {string} title @param {Model} model @param {(row: Row) => string} nameOf */
function table(title, { leaves, tally: all }, nameOf) {
  /** @type {Map<string, Tally>} */
  const groups = new Map();
  for (const row of leaves) {
    if (!isCounted(row) || (row.tokens === 0 && row.cost === null)) continue;
    const name = nameOf(row);
    const tally = groups.get(name) ?? emptyTally();
    groups.set(name, tally);
    add(tally, row);
  }
  const sorted = [...groups].sort((a, b) => b[1].cost - a[1].cost || b[1].tokens - a[1].tokens);
  const rows = sorted.slice(0, MOST_ROWS).map(([name, tally]) => {
    const share = all.cost > 0 ? (tally.cost / all.cost) * 100 : 0;
    const cost = tally.unpriced === tally.steps ? "no price" : usd(tally.cost);
    return h(
      "tr",
      "",
      h("th", { scope: "row" }, name),
      h("td", "share", h("span", "meter", h("i", { style: `width:${share}%` }))),
      ...[`${Math.round(share)}%`, number(tally.steps), tokens(tally.tokens), cost].map((it) => h("td", "", it)),
    );
  });
  const heads = ["Share", "Steps", "Tokens", "Cost"].map((it) => h("th", { scope: "col" }, it));
  const head = h("thead", "", h("tr", "", h("th", { scope: "col", colspan: 2 }, title), ...heads));
  const rest = sorted.length - rows.length;
  const foot = rest > 0 && h("caption", "muted", `and ${number(rest)} more`);
  return h("table", "costs", foot, head, h("tbody", "", ...rows));
}

/** @param {Model} model @param {Run} run */
export function costView(model, { summary: { spent, written_off: held, saved } }) {
  const { cost, tokens: used, unpriced } = model.tally;
  if (used === 0 && cost === 0 && spent.usd === 0) return [h("p", "empty", "Nothing has been spent.")];
  const notes = [
    spent.usd - cost > 0.00005 && `${usd(spent.usd - cost)} more went on calls that were cut off or run again.`,
    held.usd > 0 && `${usd(held.usd)} is written off for calls that were cut off, and may have cost less.`,
    saved.usd > 0 && `Replay saved ${usd(saved.usd)} in the latest attempt.`,
    unpriced > 0 && `There is no price for ${count(unpriced, "step")}, whose tokens are counted all the same.`,
  ];
  return [
    table("By model", model, (row) => row.model || "unnamed"),
    table("By phase", model, (row) => row.phase || "no phase"),
    table("By step", model, (row) => siteLabel(row.site)),
    ...notes.map((note) => note && h("p", "muted", note)),
  ];
}
