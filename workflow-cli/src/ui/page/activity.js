// Above the timeline's rows: how many steps were executing when, the phases, and the time axis.

import { h, svg } from "./dom.js";
import { duration, number, usd } from "./format.js";
import { HUES } from "./model.js";

/** @import { Model } from "./types" */
/** @import { Scale } from "./scale.js" */

const BINS = 300;
const MOST_PHASES = 6;

/** For each colour, the mean number of its steps in each bin. @param {Model} model @param {Scale} scale */
function bins(model, scale) {
  // Each step adds only at its two ends, and a running sum fills in the bins between.
  const layers = Array.from({ length: HUES }, () => new Float64Array(BINS + 2));
  /** @param {Float64Array} layer @param {number} time @param {number} sign */
  const edge = (layer, time, sign) => {
    const x = Math.min(Math.max(scale.at(time), 0), 1) * BINS;
    const bin = Math.floor(x);
    layer[bin] = (layer[bin] ?? 0) + sign * (bin + 1 - x);
    layer[bin + 1] = (layer[bin + 1] ?? 0) + sign * (x - bin);
  };
  for (const { kind, site, start, end } of model.leaves) {
    const layer = layers[site.hue];
    if (kind !== "step" || !layer) continue;
    edge(layer, start, 1);
    edge(layer, end, -1);
  }
  return layers.map((layer) => {
    let sum = 0;
    return layer.subarray(0, BINS).map((change) => {
      sum += change;
      return sum;
    });
  });
}

/** @param {Model} model @param {Scale} scale */
function chart(model, scale) {
  let stack = new Float64Array(BINS);
  const areas = bins(model, scale).map((layer, hue) => {
    if (layer.every((it) => it < 1e-6)) return null;
    stack = stack.map((below, bin) => below + (layer[bin] ?? 0));
    const top = Array.from(stack, (height, bin) => `V${-height.toFixed(2)}H${bin + 1}`).join("");
    return svg("path", { class: `hue-${hue}`, d: `M0 0${top}V0Z` });
  });
  const peak = Math.max(1, ...stack);
  const box = { viewBox: `0 ${-peak} ${BINS} ${peak}`, preserveAspectRatio: "none", "aria-hidden": true };
  return h(
    "div",
    "line activity",
    h("div", "name", h("span", "", "Steps in flight"), h("span", "muted", `at most ${number(scale.peak)}`)),
    h("div", { class: "track", title: "Drag to zoom" }, svg("svg", box, ...areas.reverse())),
  );
}

/** @param {Model} model @param {Scale} scale */
function phases(model, scale) {
  const named = [...model.phases].filter(([title]) => title).sort((a, b) => a[1].start - b[1].start);
  return named.slice(-MOST_PHASES).map(([title, phase]) => {
    const style = scale.over(phase);
    const progress = `${number(phase.done)} done${phase.failed ? `, ${number(phase.failed)} failed` : ""}`;
    return h(
      "div",
      "line phase",
      h("div", "name", h("span", "label", title), h("span", "muted", progress)),
      h("div", "track", style && h("i", { class: "span", style })),
      h("div", "figure", phase.end < Infinity && duration(phase.end - phase.start)),
      h("div", "figure", phase.cost > 0 && usd(phase.cost)),
    );
  });
}

/** @param {Scale} scale @param {number} width of the whole line */
function axis(scale, width) {
  const most = Math.max(2, width / 170);
  const all = scale.ticks(most);
  let last = -1;
  const ticks = all.map(({ at, time, pause }, index) => {
    const next = all[index + 1];
    const crowded = at - last < 0.6 / most || (!pause && next?.pause && next.at - at < 0.6 / most);
    if (crowded || at > 0.96) return null;
    last = at + (pause ? 0.3 / most : 0);
    const text = pause ? `${duration(pause)} later` : time ? duration(time).replace(/\.0| 0[sm]/, "") : "0";
    return h("span", { class: pause ? "tick pause" : "tick", style: `left:${at * 100}%` }, text);
  });
  const heads = ["Time", "Cost"].map((title) => h("div", "figure", title));
  return h("div", "line axis", h("div", "name", "Step"), h("div", "track", ...ticks), ...heads);
}

/** @param {Model} model @param {Scale} scale @param {number} width */
export function overview(model, scale, width) {
  return [chart(model, scale), ...phases(model, scale), axis(scale, width)];
}
