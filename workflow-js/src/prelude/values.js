// Values on their way between the script and the host.

// Taken before the script can replace them.
export const { parse, stringify } = JSON;

/**
 * JSON that the host can read: `slice` leaves halves of emoji behind, which are not text.
 * @param {unknown} value
 */
export function toJson(value) {
  const json = stringify(value) ?? "null";
  if (!json.includes("\\ud")) return json;
  return json.replace(/\\(?:ud[89a-f]..|.)/g, (it) => (it.length > 2 ? "\ufffd" : it));
}

/** @param {unknown} value */
export function show(value) {
  if (typeof value !== "object" || value === null || value instanceof Error) return String(value);
  try {
    return toJson(value);
  } catch {
    return Object.prototype.toString.call(value);
  }
}

/** @param {unknown} value */
export const optional = (value) =>
  value === undefined || value === null || value === "" ? undefined : String(value);

/**
 * Makes a value that came from JSON read-only, all the way down.
 * @param {unknown} value
 */
export function freeze(value) {
  if (typeof value === "object" && value) Object.values(Object.freeze(value)).forEach(freeze);
  return value;
}

/**
 * @param {unknown} holds
 * @param {string} message
 */
export function check(holds, message) {
  if (!holds) throw new TypeError(message);
}

/** @param {any} error */
export const describe = (error) => ({
  text: show(error),
  stack: String(error?.stack ?? ""),
});
