// The steps as a tree against time. A closed branch shows its steps side by side, which is what
// makes a pipeline's overlap plain. Only the rows in view exist, so a run's size does not matter.

import { overview } from "./activity.js";
import { byId, field, h, harmless, mark, update } from "./dom.js";
import { count, duration, number, usd } from "./format.js";
import { isCounted, isLeaf, siteLabel } from "./model.js";
import { go, link, route } from "./route.js";
import { Scale } from "./scale.js";

/** @import { Model, Row } from "./types" */

/** As `--row` in the style sheet. */
const HEIGHT = 26;
const OVERSCAN = 12;
/** A closed group with more rows than this is drawn as one span. */
const MOST_BARS = 120;
const MOST_LEGEND = 8;

const [list, sheet, head, search] = [byId("rows"), byId("sheet"), byId("overview"), field("step-search")];

/** @type {Model | null} */
let model = null;
let scale = new Scale([], 0);
/** @type {Scale["window"] | null} */
let zoom = null;
/** @type {Row[]} */
let shown = [];
let filter = "";
/** The keys of the groups that a person has opened or closed. @type {Set<string>} */
const toggled = new Set();
/** @type {Map<number, HTMLElement>} */
const drawn = new Map();
/** The key of the row that the keyboard is on. */
let cursor = "";
let selected = "";

/** @param {Row} row */
function isOpen(row) {
  const byDefault = isLeaf(row)
    ? row.state === "waiting" || row.parent?.kind !== "fan_out"
    : row.kind !== "branch" || row.after - row.index > MOST_BARS;
  return canOpen(row) && byDefault !== toggled.has(row.key);
}

/** @param {Row} row */
function canOpen(row) {
  return !isLeaf(row) || (row.children > 0 && !filter);
}

/** @param {Model} model */
function visibleRows({ rows, leaves }) {
  const [{ state, site }, text] = [route(), search.value.trim().toLowerCase()];
  const before = filter;
  filter = state + site + text;
  if (filter !== before) list.scrollTop = 0;
  if (filter) {
    /** @param {Row} row */
    const says = (row) => [row.key, row.label, row.phase, row.model, row.error, row.note].join("\n").toLowerCase();
    // The counts are of steps.
    const counted = state ? leaves.filter((row) => row.state === state && isCounted(row)) : leaves;
    const chosen = counted.filter((row) => !site || row.site.path === site);
    return (text ? chosen.filter((row) => says(row).includes(text)) : chosen).sort(byStart);
  }
  /** @type {Row[]} */
  const visible = [];
  /** @param {number} first @param {number} after @param {boolean} areBranches */
  const add = (first, after, areBranches) => {
    const siblings = [];
    for (let row = rows[first]; row && row.index < after; row = rows[row.after]) siblings.push(row);
    // In the order of their names, keyed branches would push each other down as they start.
    const keyed = areBranches && siblings.some((row) => !/^\/\d+(\/|$)/.test(row.key.slice(row.parent?.key.length)));
    for (const row of keyed ? siblings.sort(byStart) : siblings) {
      visible.push(row);
      if (isOpen(row)) add(row.index + 1, row.after, row.kind === "fan_out");
    }
  };
  add(0, rows.length, false);
  return visible;
}

/** @param {Row} a @param {Row} b */
function byStart(a, b) {
  return a.start - b.start || 0;
}

/** @param {Row} row */
function bar(row) {
  const [style, { hue }] = [scale.over(row), (row.kind === "tool" ? (row.parent ?? row) : row).site];
  const classes = `bar hue-${hue} ${row.kind} ${row.state}${row.reused ? " reused" : ""}`;
  const title = harmless(`${row.label || row.kind} · ${row.state}\n${row.key}\n${row.error || row.note}`.trim());
  const className = row.key === selected ? `${classes} chosen` : classes;
  return style && h("i", { class: className, style, title, "data-key": row.key });
}

/** The row's bars, and the first failure among them. @param {Row} row */
function track(row) {
  if (!isLeaf(row) && (isOpen(row) || row.after - row.index > MOST_BARS)) {
    const style = scale.over(row);
    return h("div", "track", style && h("i", { class: "span", style }));
  }
  // An agent's bar covers what is under it.
  const leaves = [];
  for (let next = model?.rows[row.index]; next && next.index < row.after; ) {
    if (isLeaf(next)) leaves.push(next);
    next = model?.rows[isLeaf(next) ? next.after : next.index + 1];
  }
  const error = leaves.find((leaf) => leaf.state === "failed")?.error;
  const [before, after] = [scale.at(row.start), 1 - scale.at(row.end)];
  const room = Math.min(Math.max(before, after), 1) * 100;
  const style = after > before ? `right:0;width:${room}%` : `left:0;width:${room}%;text-align:right`;
  return h("div", "track", ...leaves.map(bar), error && h("span", { class: "reason", style }, error));
}

/** A row's name, and a note beside it. @param {Row} row */
function naming(row) {
  const own = filter || !row.parent ? row.key : row.key.slice(row.parent.key.length + 1);
  if (row.kind === "branch") {
    const first = model?.rows[row.index + 1];
    return [own, first?.site.shared === "" ? first.label : ""];
  }
  if (row.kind === "fan_out") {
    const all = count(Math.max(row.width, row.children), "branch", "branches");
    return [row.site.kind, row.children < row.width ? `${number(row.children)} of ${all}` : all];
  }
  const label = row.label || siteLabel(row.site);
  // A branch of one step is that step's row, and is named like the branches around it.
  const isBranch = !filter && row.parent?.kind === "fan_out";
  const [name, note] = isBranch ? [own.slice(0, own.indexOf("/")), label] : [label, own];
  return [name, row.note ? `${row.note} · ${note}` : note];
}

/** @param {Row} row @param {number} position */
function line(row, position) {
  const [[label, note], depth] = [naming(row), filter ? 0 : row.depth];
  const took = Math.min(row.end, scale.now) - row.start;
  const attributes = {
    id: `row-${position}`,
    class: row.key === cursor ? "line row cursor" : "line row",
    role: "treeitem",
    style: `transform:translateY(${position * HEIGHT}px)`,
    "data-key": row.key,
    "aria-level": depth + 1,
    "aria-expanded": canOpen(row) ? isOpen(row) : undefined,
    "aria-selected": row.key === selected,
  };
  const name = { class: "name", style: `padding-left:${Math.min(depth, 8) * 14}px`, title: row.key };
  return h(
    "div",
    attributes,
    h("div", name, h("span", "twist"), mark(row.state), h("span", "label", label), h("span", "key", note)),
    track(row),
    h("div", "figure", row.reused ? "reused" : took >= 0 && duration(took)),
    h("div", "figure", row.cost !== null && usd(row.cost)),
  );
}

/** Draws the rows that have come into view; with `afresh`, all that are in view. */
function paint(afresh = false) {
  const first = Math.max(0, Math.floor(list.scrollTop / HEIGHT) - OVERSCAN);
  const last = Math.min(shown.length, first + Math.ceil(list.clientHeight / HEIGHT) + 2 * OVERSCAN);
  const lines = shown.slice(first, last).map((row, offset) => {
    return (!afresh && drawn.get(first + offset)) || line(row, first + offset);
  });
  // A click is lost if its element is replaced between the press and the release.
  if (afresh) update(sheet, ...lines);
  else {
    for (const [position, element] of drawn) if (position < first || position >= last) element.remove();
    const kept = lines.findIndex((element) => element.isConnected);
    sheet.prepend(...lines.slice(0, Math.max(kept, 0)));
    sheet.append(...lines.filter((element) => !element.isConnected));
  }
  drawn.clear();
  for (const [offset, element] of [...sheet.children].entries()) {
    drawn.set(first + offset, /** @type {HTMLElement} */ (element));
  }
  const active = sheet.querySelector(".cursor");
  if (active) list.setAttribute("aria-activedescendant", active.id);
  else list.removeAttribute("aria-activedescendant");
}

function layOut() {
  shown = model ? visibleRows(model) : [];
  sheet.style.height = `${shown.length * HEIGHT}px`;
  byId("no-rows").hidden = shown.length > 0 || !model;
  list.hidden = shown.length === 0;
  paint(true);
}

/** @param {Model} model */
function legend({ stages }) {
  const chosen = route().site;
  const listed = stages.filter((site, index) => index < MOST_LEGEND || site.path === chosen);
  return listed.map((site) => {
    const href = link({ site: site.path === chosen ? "" : site.path });
    const attributes = { href, "aria-current": site.path === chosen };
    const hasTwin = listed.some((other) => other !== site && siteLabel(other) === siteLabel(site));
    return h("a", attributes, h("i", `swatch hue-${site.hue}`), siteLabel(site), hasTwin && ` ${site.name}`);
  });
}

function draw() {
  scale.window = zoom ?? { from: 0, to: scale.length || 1 };
  byId("unzoom").hidden = !zoom;
  update(byId("legend"), ...(model ? legend(model) : []));
  update(head, ...(model?.leaves.length ? overview(model, scale, head.clientWidth) : []));
  layOut();
}

/** @param {Model | null} next `null` forgets the run. */
export function showTimeline(next) {
  if (!next) {
    [zoom, cursor, search.value] = [null, "", ""];
    toggled.clear();
  }
  if (next !== model || next?.tally.running) scale = new Scale(next?.leaves.filter(isCounted) ?? [], Date.now());
  [model, selected] = [next, route().step];
  draw();
}

/** @param {number} from @param {number} to shares of the window */
function zoomTo(from, to) {
  const width = Math.max(scale.place(to) - scale.place(from), 0.01);
  const start = Math.max(0, Math.min(scale.place(from), scale.length - width));
  zoom = width >= scale.length ? null : { from: start, to: start + width };
  draw();
}

/** @param {number} factor @param {Row | undefined} row to keep in the middle */
function zoomBy(factor, row) {
  const middle = row && row.start <= row.end ? (scale.at(row.start) + scale.at(row.end)) / 2 : 0.5;
  zoomTo(middle - factor / 2, middle + factor / 2);
}

/** @param {Row} row */
function activate(row) {
  if (isLeaf(row)) go({ step: row.key });
  else toggle(row);
}

/** @param {Row} row */
function toggle(row) {
  if (!toggled.delete(row.key)) toggled.add(row.key);
  layOut();
}

/** @param {number} position */
function moveTo(position) {
  const at = Math.max(0, Math.min(position, shown.length - 1));
  const row = shown[at];
  if (!row) return;
  cursor = row.key;
  list.scrollTop = Math.max(Math.min(list.scrollTop, at * HEIGHT), (at + 1) * HEIGHT - list.clientHeight);
  paint(true);
  if (selected && isLeaf(row)) go({ step: row.key });
}

list.addEventListener("keydown", (event) => {
  const at = shown.findIndex((row) => row.key === cursor);
  const [row, page] = [shown[at], Math.floor(list.clientHeight / HEIGHT)];
  /** @type {Record<string, () => unknown>} */
  const keys = {
    ArrowDown: () => moveTo(at + 1),
    ArrowUp: () => moveTo(at - 1),
    PageDown: () => moveTo(at + page),
    PageUp: () => moveTo(at - page),
    Home: () => moveTo(0),
    End: () => moveTo(Infinity),
    ArrowRight: () => row && canOpen(row) && (isOpen(row) ? moveTo(at + 1) : toggle(row)),
    ArrowLeft: () => row && (isOpen(row) ? toggle(row) : row.parent && !filter && moveTo(shown.indexOf(row.parent))),
    Enter: () => row && activate(row),
    "+": () => zoomBy(0.5, row),
    "-": () => zoomBy(2, row),
    0: () => zoomTo(0, Infinity),
  };
  const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : keys[event.key];
  if (action) event.preventDefault();
  action?.();
});

list.addEventListener("click", ({ target }) => {
  /** @param {string} selector */
  const keyAt = (selector) => /** @type {Element} */ (target).closest(selector)?.getAttribute("data-key");
  const key = keyAt("[data-key]");
  const row = model?.rows.find((it) => it.key === key);
  cursor = keyAt(".row") ?? cursor;
  if (row && canOpen(row) && /** @type {Element} */ (target).matches(".twist")) toggle(row);
  else if (row) activate(row);
});

head.addEventListener("pointerdown", (press) => {
  const box = /** @type {Element} */ (press.target).closest(".track")?.getBoundingClientRect();
  if (!box || press.button !== 0) return;
  const [brush, dragging] = [h("div", "brush"), new AbortController()];
  /** @param {PointerEvent} event */
  const range = ({ clientX }) => {
    const x = Math.max(box.left, Math.min(clientX, box.right));
    return { left: Math.min(x, press.clientX), width: Math.abs(x - press.clientX) };
  };
  /** @param {PointerEvent} event */
  const move = (event) => {
    const [{ left, width }, { top, height }] = [range(event), head.getBoundingClientRect()];
    brush.style.cssText = `left:${left}px;width:${width}px;top:${top}px;height:${height}px`;
  };
  /** @param {PointerEvent} event */
  const release = (event) => {
    const { left, width } = range(event);
    dragging.abort();
    brush.remove();
    if (width > 4) zoomTo((left - box.left) / box.width, (left + width - box.left) / box.width);
  };
  document.body.append(brush);
  addEventListener("pointermove", move, { signal: dragging.signal });
  addEventListener("pointerup", release, { signal: dragging.signal });
});

byId("unzoom").addEventListener("click", () => {
  zoomTo(0, Infinity);
  list.focus();
});
list.addEventListener("scroll", () => paint(), { passive: true });
search.addEventListener("input", layOut);
new ResizeObserver(() => paint()).observe(list);
