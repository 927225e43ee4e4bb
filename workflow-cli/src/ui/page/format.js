// Numbers and times for people.

/** @import { Time } from "./types" */

const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const cents = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });

export const number = whole.format;
export const tokens = compact.format;

/** @param {number} n @param {string} one @param {string} [many] */
export function count(n, one, many = `${one}s`) {
  return `${number(n)} ${n === 1 ? one : many}`;
}

/** @param {number} dollars */
export function usd(dollars) {
  if (dollars >= 1 || dollars === Number(dollars.toFixed(2))) return cents.format(dollars);
  return dollars < 0.00005 ? "<$0.0001" : `$${dollars.toFixed(4)}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 999.5) return `${Number(ms.toFixed(ms < 10 ? 1 : 0))} ms`;
  if (ms < 59_950) return `${(ms / 1000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1000);
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (minutes < 60) return `${minutes}m ${seconds % 60}s`;
  return hours < 48 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

/** @param {Time} time */
export function millis(time) {
  return time.secs_since_epoch * 1000 + time.nanos_since_epoch / 1e6;
}

/** @param {Time} time */
export function ago(time) {
  const minutes = Math.floor((Date.now() - millis(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

/** @param {Time} time */
export function date(time) {
  return new Date(millis(time)).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

/** @param {string} name */
export function words(name) {
  return name.replaceAll("_", " ");
}
