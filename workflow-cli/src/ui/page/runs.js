// The list of runs, with those that wait for a person first.

import { get } from "./api.js";
import { byId, field, h, mark, update } from "./dom.js";
import { ago, number, usd } from "./format.js";
import { link, route } from "./route.js";

/** @import { Listing, Run } from "./types" */

const PAGE = 100;
const [search, state] = [field("run-search"), field("run-state")];

/** @type {Listing} */
let listing = { runs: [], asking: [] };
let limit = PAGE;

/** @param {string} id @param {Run | undefined} run @param {number | undefined} questions */
function entry(id, run, questions) {
  const spent = run?.summary.spent.usd;
  return h(
    "a",
    { class: "run", href: link({ run: id }), "aria-current": id === route().run },
    mark(run?.state ?? "waiting"),
    h("span", "label", id),
    questions ? h("span", { class: "badge", title: "Waiting for you" }, number(questions)) : h("span"),
    run && h("span", "muted", `${run.state} · ${ago(run.created)}`),
    !!spent && h("span", "muted", usd(spent)),
  );
}

function showMore() {
  limit *= 3;
  state.dispatchEvent(new Event("change"));
}

function draw() {
  const [text, asking] = [search.value.trim().toLowerCase(), new Map(listing.asking)];
  const runs = new Map(listing.runs.map((run) => [run.id, run]));
  /** @param {string} title @param {string[]} ids */
  const section = (title, ids) => {
    const found = ids.filter((id) => `${id}\n${runs.get(id)?.workflow ?? ""}`.toLowerCase().includes(text));
    const entries = found.map((id) => entry(id, runs.get(id), asking.get(id)));
    return found.length > 0 ? [h("h2", "heading", title), ...entries] : [];
  };
  const entries = [
    ...section("Waiting for you", [...asking.keys()].filter((id) => !state.value || runs.has(id)).slice(0, limit)),
    ...section(
      "Runs",
      [...runs.keys()].filter((id) => !asking.has(id)),
    ),
  ];
  const more = runs.size >= limit && h("button", { type: "button", click: showMore }, "Load older runs");
  update(byId("runs"), ...entries, entries.length === 0 && h("p", "empty", "No runs."), more);
}

/** Gives the newest run's id. */
export async function refreshRuns() {
  listing = await get("runs", { limit: String(limit), ...(state.value && { state: state.value }) });
  draw();
  return listing.runs[0]?.id;
}

search.addEventListener("input", draw);
