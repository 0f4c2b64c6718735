// Turns what people type into a search for services, in any letter case, with any quotes or none.

/** @typedef {Record<string, string | number | boolean>} Predicates */

const TEXT = String.raw`'(?:[^']|'')*'`;
const QUOTED = String.raw`"(?:[^"]|"")*"|“[^”]*”|‘[^’]*’`;
const KEY = String.raw`${QUOTED}|[\p{L}_][\p{L}\p{N}_.]*`;
const VALUE = String.raw`${TEXT}|${QUOTED}|[^\s,()'"<>=]+(?![^\s,)])`;
/** Text is matched first, so that nothing inside it is taken for a comparison. */
const COMPARISON = new RegExp(String.raw`${TEXT}|(${KEY})\s*(==?|<>|!=|<=?|>=?)\s*(${VALUE})`, "gu");
const CONSTANT = /^(-?\d+(\.\d+)?(e[+-]?\d+)?|true|false|null)$/i;

const fold = (/** @type {unknown} */ text) => String(text).toLowerCase();
const unquoted = (/** @type {string} */ text) =>
  /^['"“‘]/.test(text) ? text.slice(1, -1).replaceAll(text[0] + text[0], text[0]) : text;
const asName = (/** @type {string} */ key) => (/^[a-z_]\w*$/i.test(key) ? key : `"${key.replaceAll('"', '""')}"`);
const asConstant = (/** @type {unknown} */ value) =>
  typeof value === "string" ? `'${value.replaceAll("'", "''")}'` : String(value);

/**
 * As a condition that finds them again.
 * @param {Predicates} predicates
 */
export function predicatesInWords(predicates) {
  return Object.entries(predicates)
    .map(([key, value]) => `${asName(key)} = ${asConstant(value)}`)
    .join(", ");
}

/**
 * The SQL for a condition, with names and values spelled as the known predicates have them. Comparisons that only a
 * comma or a space divides must all hold. Undefined for plain words.
 * @param {string} typed
 * @param {Predicates[]} known
 */
export function conditionOf(typed, known) {
  if (!/[=<>]|\s(like|ilike|in|is|between)[\s(]/i.test(typed)) return undefined;
  const spellings = Map.groupBy(new Set(known.flatMap(Object.keys)), fold);
  /** @type {(key: string, operator: string, value: string) => string} */
  const compare = (key, operator, value) => {
    const isBare = unquoted(value) === value;
    const values = [...new Set(known.map((it) => it[key]))].filter((it) => fold(it) === fold(unquoted(value)));
    // Two predicates may be compared with each other.
    const other = values.length === 0 && !value.startsWith("'") && spellings.get(fold(unquoted(value)))?.[0];
    const typedValue = other ? asName(other) : isBare && CONSTANT.test(value) ? value : asConstant(unquoted(value));
    const constants = values.length > 0 ? values.map(asConstant) : [typedValue];
    const isEqual = operator.startsWith("=");
    if (constants.length === 1 || !(isEqual || ["<>", "!="].includes(operator))) {
      return `${asName(key)} ${operator} ${constants[0]}`;
    }
    return `${asName(key)} ${isEqual ? "IN" : "NOT IN"} (${constants.join(", ")})`;
  };
  let condition = "";
  let done = 0;
  for (const { 0: whole, 1: key, 2: operator, 3: value, index } of typed.matchAll(COMPARISON)) {
    if (key === undefined) continue;
    const between = typed.slice(done, index);
    const each = (spellings.get(fold(unquoted(key))) ?? [unquoted(key)]).map((it) => compare(it, operator, value));
    condition += done > 0 && /^[\s,]*$/.test(between) ? " AND " : between;
    condition += each.length > 1 ? `(${each.join(" OR ")})` : each[0];
    done = index + whole.length;
  }
  return condition + typed.slice(done).replace(/,\s*$/, "");
}

/**
 * Whether a topic matches a filter, or has the typed text in it.
 * @param {string} topic
 * @param {string} typed
 */
export function matchesTopic(topic, typed) {
  const levels = fold(topic).split("/");
  const wanted = fold(typed).split("/");
  const isOpen = wanted.at(-1) === "#";
  const fixed = isOpen ? wanted.slice(0, -1) : wanted;
  const hasLength = isOpen ? levels.length >= fixed.length : levels.length === fixed.length;
  return fold(topic).includes(fold(typed)) || (hasLength && fixed.every((it, at) => it === "+" || it === levels[at]));
}
