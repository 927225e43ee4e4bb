// Time and chance, which are the same on every attempt.

import { run } from "./state.js";

const { imul } = Math;

/** @param {number} bits */
export function mix(bits) {
  const first = imul(bits ^ (bits >>> 16), 0x7feb352d);
  const second = imul(first ^ (first >>> 15), 0x846ca68b);
  return (second ^ (second >>> 16)) >>> 0;
}

Math.random = () => {
  const { high, low } = run.here.dice;
  const draw = mix(high + ++run.here.dice.draws);
  const upper = mix(draw ^ low);
  return (upper * 2 ** 21 + (mix(upper + draw) >>> 11)) / 2 ** 53;
};

/** @param {number} now */
export function stopClock(now) {
  Date.now = () => now;
  const FixedDate = new Proxy(Date, {
    apply: (target) => new target(now).toString(),
    construct: (target, parts, made) =>
      Reflect.construct(target, parts.length ? parts : [now], made),
  });
  Date.prototype.constructor = FixedDate;
  globalThis.Date = FixedDate;
}
