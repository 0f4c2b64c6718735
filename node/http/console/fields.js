// The fields of a result's rows, in the order in which they first appeared. A nested field is named by its path.

import { hasFields, isNumber, numberIn } from "./values.js";

/** Past these limits, fields are shown as JSON, several in a cell. */
const MOST_FIELDS = 200;
const DEEPEST = 4;

/**
 * Adds a number to a name that is taken.
 * @param {string} plain
 * @param {string[]} taken
 */
export function unusedName(plain, taken) {
  let name = plain;
  for (let number = 2; taken.includes(name); number++) name = `${plain}_${number}`;
  return name;
}

export class Field {
  /** Some row has a number here. */
  hasNumbers = false;
  /** Some row has a number here, or text that spells one. */
  isPlottable = false;
  #path;

  /**
   * @param {string[]} path
   * @param {string} name
   */
  constructor(path, name) {
    this.#path = path;
    this.name = name;
  }

  /**
   * Undefined if the row lacks the field.
   * @param {unknown} data
   */
  of(data) {
    let value = data;
    for (const key of this.#path) {
      if (typeof value !== "object" || value === null || Array.isArray(value) || !Object.hasOwn(value, key)) return;
      value = /** @type {Record<string, unknown>} */ (value)[key];
    }
    return this.#path.length < DEEPEST && hasFields(value) ? undefined : value;
  }
}

/** @typedef {{field?: Field, inner: Map<string, Branch>}} Branch */

export class Fields {
  /** @type {Field[]} */
  all = [];
  /** Some rows have fields that are not among `all`. */
  hasOthers = false;
  /** @type {Branch} */
  #root = { inner: new Map() };

  /**
   * Takes note of a row's fields.
   * @param {unknown} value
   * @param {string[]} path
   */
  add(value, branch = this.#root, path = []) {
    if (path.length < DEEPEST && hasFields(value)) {
      for (const key of Object.keys(value)) {
        if (!branch.inner.has(key) && this.all.length < MOST_FIELDS) branch.inner.set(key, { inner: new Map() });
        const inner = branch.inner.get(key);
        if (inner) this.add(value[key], inner, [...path, key]);
        else this.hasOthers = true;
      }
      return;
    }
    if (!branch.field) {
      branch.field = new Field(path, this.#unusedName(path));
      this.all.push(branch.field);
    }
    branch.field.hasNumbers ||= isNumber(value);
    branch.field.isPlottable ||= numberIn(value) !== undefined;
  }

  /** @param {string[]} path */
  #unusedName(path) {
    const plain = path.join(".") || (path.length === 0 ? "value" : '""');
    return unusedName(
      plain,
      this.all.map(({ name }) => name),
    );
  }

  /**
   * What a row has beside the fields in `all`, if anything.
   * @param {unknown} value
   * @returns {Record<string, unknown> | undefined}
   */
  othersOf(value, branch = this.#root, depth = 0) {
    if (depth === DEEPEST || !hasFields(value)) return undefined;
    const others = Object.entries(value).flatMap(([key, field]) => {
      const inner = branch.inner.get(key);
      const rest = inner ? this.othersOf(field, inner, depth + 1) : field;
      return rest === undefined ? [] : [[key, rest]];
    });
    return others.length > 0 ? Object.fromEntries(others) : undefined;
  }
}
