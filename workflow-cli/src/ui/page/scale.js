// The time axis. A run may wait for days between two busy minutes, so long pauses are folded.

/** @import { Row } from "./types" */
/** @typedef {{start: number, end: number, x: number}} Stretch `x` is its start on the folded axis. */

/** The share of the busy time that all folded pauses take, and one at most. */
const [ALL_PAUSES, ONE_PAUSE] = [0.3, 0.04];

/** The stretches in which any step was executing, and the most that were at once. @param {Row[]} leaves @param {number} now */
function busy(leaves, now) {
  const [starts, ends] = [new Float64Array(leaves.length), new Float64Array(leaves.length)];
  leaves.forEach(({ start, end, kind }, index) => {
    starts[index] = start;
    ends[index] = kind === "gate" ? start : Math.max(start, Math.min(end, now));
  });
  starts.sort();
  ends.sort();
  /** @type {Stretch[]} */
  const stretches = [];
  let [ended, peak] = [0, 0];
  starts.forEach((start, index) => {
    while ((ends[ended] ?? Infinity) <= start) ended += 1;
    peak = Math.max(peak, index + 1 - ended);
    const [last, end] = [stretches.at(-1), ends[index] ?? start];
    if (last && start <= last.end) last.end = end;
    else stretches.push({ start, end, x: 0 });
  });
  return { all: stretches, peak };
}

export class Scale {
  /** @param {Row[]} leaves @param {number} now */
  constructor(leaves, now) {
    const { all, peak } = busy(leaves, now);
    this.peak = peak;
    const total = Math.max(
      all.reduce((sum, it) => sum + it.end - it.start, 0),
      1,
    );
    /** @type {Stretch[]} */
    this.stretches = [];
    for (const next of all) {
      const last = this.stretches.at(-1);
      if (last && next.start - last.end < Math.max(total / 4, 200)) last.end = next.end;
      else this.stretches.push(next);
    }
    this.pause = total * Math.min(ONE_PAUSE, ALL_PAUSES / this.stretches.length);
    /** The axis, with room at its end for a gate that still waits. */
    this.length = 0;
    for (const stretch of this.stretches) {
      stretch.x = this.length;
      this.length += stretch.end - stretch.start + this.pause;
    }
    this.now = now;
    /** The part of the axis that is shown. */
    this.window = { from: 0, to: this.length || 1 };
  }

  /** Where a time lies in the window, from 0 to 1. @param {number} time */
  at(time) {
    let [low, high] = [0, this.stretches.length - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if ((this.stretches[middle]?.start ?? 0) <= time) low = middle;
      else high = middle - 1;
    }
    const stretch = this.stretches[low];
    if (!stretch) return 0;
    const { start, end, x } = stretch;
    const until = Math.min(time, this.now);
    const resumes = this.stretches[low + 1]?.start ?? this.now;
    const paused = until > end ? (this.pause * (until - end)) / (resumes - end) : 0;
    return this.share(x + Math.min(until, end) - start + paused);
  }

  /** @param {number} x */
  share(x) {
    return (x - this.window.from) / (this.window.to - this.window.from);
  }

  /** The place on the axis at a share of the window. @param {number} share */
  place(share) {
    return this.window.from + share * (this.window.to - this.window.from);
  }

  /** Round times in the window, counted from the start of their stretch. @param {number} most */
  ticks(most) {
    const least = (this.window.to - this.window.from) / most;
    const units = [1, 2, 5, 10, 20, 50, 100, 200, 500];
    const seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600];
    const step = [...units, ...seconds.map((it) => it * 1000)].find((it) => it >= least) ?? least;
    const ticks = [];
    for (const [index, { start, end, x }] of this.stretches.entries()) {
      const pause = start - (this.stretches[index - 1]?.end ?? start);
      const first = Math.max(0, Math.ceil((this.window.from - x) / step)) * step;
      for (let time = first; time <= Math.min(end - start, this.window.to - x); time += step) {
        ticks.push({ at: this.share(x + time), time, pause: time === 0 ? pause : 0 });
      }
    }
    return ticks;
  }

  /** Styles that lay an element over a span of time, unless it is out of the window.
   * @param {{start: number, end: number}} span */
  over({ start, end }) {
    if (start > end) return null;
    const [left, right] = [Math.max(this.at(start), 0), Math.min(this.at(end), 1)];
    return left > right ? null : `left:${left * 100}%;width:${(right - left) * 100}%`;
  }
}
