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

/**
 * The same for a value that is stored or shown to a person. It refuses what JSON would lose.
 * @param {unknown} value
 * @param {string} name
 */
export function toExactJson(value, name) {
  const json = toJson(value);
  // Those are what such a part would have become.
  if (!json.includes("{}") && !json.includes("null")) return json;
  const [problem, place] = findLoss(value) ?? [];
  check(!problem, `${name}${place} is ${problem}`);
  return json;
}

/**
 * @param {any} value
 * @returns {[string, string] | undefined} What is wrong, and where.
 */
function findLoss(value) {
  if (typeof value === "number") return Number.isFinite(value) ? undefined : [`${value}`, ""];
  if (typeof value !== "object" || value === null || value.toJSON) return undefined;
  if (value instanceof Map) return ["a Map; use Object.fromEntries()", ""];
  if (value instanceof Set) return ["a Set; use Array.from()", ""];
  for (const key of Object.keys(value)) {
    const loss = findLoss(value[key]);
    if (loss) return [loss[0], (Array.isArray(value) ? `[${key}]` : `.${key}`) + loss[1]];
  }
  return undefined;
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
