// The values in readings. A number that JavaScript would round is kept as it was written.

/** @typedef {{rawJSON: string}} Exact */

const json = /** @type {JSON & {rawJSON(text: string): Exact, isRawJSON(value: unknown): value is Exact}} */ (JSON);
const LONG_NUMBER = /\d[\d.]{15}|\de[+-]?\d{3}/i;
const DECIMAL = /^-?\d+(\.\d+)?$/;

/** @type {(key: string, value: unknown, context?: {source?: string}) => unknown} */
function keepExact(_, value, context) {
  const source = typeof value === "number" ? context?.source : undefined;
  return source && LONG_NUMBER.test(source) && String(value) !== source ? json.rawJSON(source) : value;
}

/**
 * @param {string} text
 * @returns {import("./result.js").Line}
 */
export function parseLine(text) {
  const line = JSON.parse(text, LONG_NUMBER.test(text) ? keepExact : undefined);
  line.characters = text.length;
  return line;
}

/**
 * Whether a value is an object that has fields.
 * @param {unknown} value
 * @returns {value is Record<string, unknown>}
 */
export function hasFields(value) {
  if (typeof value !== "object" || value === null || Array.isArray(value) || json.isRawJSON(value)) return false;
  return Object.keys(value).length > 0;
}

/** @param {unknown} value */
export function isNumber(value) {
  return typeof value === "number" || json.isRawJSON(value);
}

/**
 * Text that spells a number counts as that number, as it does in a query.
 * @param {unknown} value
 */
export function numberIn(value) {
  const isDecimal = typeof value === "string" && DECIMAL.test(value);
  const number = json.isRawJSON(value) ? Number(value.rawJSON) : isDecimal ? Number(value) : value;
  return typeof number === "number" && Number.isFinite(number) ? number : undefined;
}

/** @param {unknown} value */
export function textOf(value) {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}
