// The plot of a result: one numeric field, with a line for each producer or group.

import { html, refresh, toned } from "./dom.js";
import { Drawing } from "./drawing.js";
import { producerOf } from "./result.js";
import { History, tracesOf } from "./traces.js";
import { numberIn, textOf } from "./values.js";
import { byName, clipped, counted, figure } from "./words.js";

/** @typedef {import("./result.js").Row} Row */
/** @typedef {import("./fields.js").Field} Field */

const COLOURS = 10;
const MOST_LINES = 500;
const MOST_IN_KEY = 30;
const IS_TIME = /^\d{4}-\d\d-\d\dT\d\d:/;

/**
 * Gives a list an option for each field that it lacks. An option's value is the field's index.
 * @param {HTMLSelectElement} list
 * @param {Field[]} fields
 * @param {(field: Field) => boolean} fits
 */
function offer(list, fields, fits) {
  const offered = new Set([...list.options].map(({ value }) => value));
  fields.forEach((field, index) => {
    if (fits(field) && !offered.has(String(index)))
      list.append(html("option", { value: index }, clipped(field.name, 40)));
  });
}

/**
 * Readings that were sent together with no time of their own all have one time, which would draw them as one stroke.
 * @param {import("./traces.js").Traces} traces
 */
function sharesTimes(traces) {
  const lines = [...traces.values()];
  const points = lines.reduce((sum, line) => sum + line.length, 0);
  const times = lines.reduce((sum, line) => sum + line.filter(({ x }, at) => x !== line[at - 1]?.x).length, 0);
  return !lines[0][0].row.window && times < 20 * lines.length && 10 * times <= points;
}

/**
 * Whether a field holds the row's own time, in any unit from seconds to nanoseconds.
 * @param {Row | undefined} row
 * @param {Field} field
 */
function isTimeOf(row, field) {
  const value = numberIn(field.of(row?.data)) ?? NaN;
  return [1e3, 1, 1e-3, 1e-6].some((milliseconds) => Math.abs(value * milliseconds - (row?.at ?? NaN)) < 1000);
}

export class Plot {
  /** The names of the columns that a query groups by. @type {string[]} */
  groupColumns = [];
  #history = new History();
  #field = html("select", { name: "field" });
  #isFieldChosen = false;
  #linesBy = html("select", { name: "lines" }, html("option", { value: "" }, "producer or group"));
  #search = html("input", { type: "search", autocapitalize: "off", spellcheck: "false" });
  #searchLabel = html("label", { hidden: "" }, "Only lines named", this.#search);
  #drawing = new Drawing();
  #key = html("p", { class: "key" });
  /** A line keeps its colour when others appear. @type {Map<string, string>} */
  #styles = new Map();
  element = html(
    "div",
    { hidden: "" },
    html(
      "div",
      { class: "fields" },
      html("label", {}, "Plot", this.#field),
      html("label", {}, "A line for each", this.#linesBy),
      this.#searchLabel,
    ),
    this.#drawing.element,
    this.#key,
  );

  /** @param {() => void} onChoice */
  constructor(onChoice) {
    this.#field.addEventListener("input", () => (this.#isFieldChosen = true));
    this.#linesBy.addEventListener("input", () => this.#styles.clear());
    this.element.addEventListener("input", onChoice);
  }

  /**
   * @param {Row[]} rows
   * @param {Field[]} fields
   */
  addGivenUp(rows, fields) {
    this.#history.add(rows, fields, this.#byProducerAndGroup(fields));
  }

  /** @param {Field[]} fields */
  #byProducerAndGroup(fields) {
    const keys = fields.filter(({ name }) => this.groupColumns.includes(name));
    if (keys.length === 0) return producerOf;
    return (/** @type {Row} */ row) => {
      const producer = producerOf(row);
      const values = keys.map((key) => [key.name, textOf(key.of(row.data))]);
      // A group's time, as from `date_trunc`, is where its point lies, and not which line it is on.
      const groups = values.filter(([, value]) => !IS_TIME.test(value) && value !== producer);
      return [producer, ...groups.map(([name, value]) => `${name} = ${value}`)].filter(Boolean).join(", ");
    };
  }

  /**
   * @param {Row[]} rows
   * @param {Field[]} fields
   * @param {boolean} isCurrent False for rows from before a pause, which the history may have overtaken.
   */
  draw(rows, fields, isCurrent) {
    offer(this.#field, fields, (field) => field.isPlottable);
    offer(this.#linesBy, fields, () => true);
    const isMeasure = (/** @type {Field} */ it) =>
      it.hasNumbers && !this.groupColumns.includes(it.name) && !isTimeOf(rows[0], it);
    const measure = fields.findIndex(isMeasure);
    if (!this.#isFieldChosen && measure >= 0) this.#field.value = String(measure);
    this.element.hidden = this.#field.length === 0;
    if (this.element.hidden) return;

    const field = fields[Number(this.#field.value)];
    const by = this.#linesBy.value ? fields[Number(this.#linesBy.value)] : undefined;
    const nameOf = by
      ? (/** @type {Row} */ row) => `${by.name} = ${textOf(by.of(row.data)) || "none"}`
      : this.#byProducerAndGroup(fields);
    const traces = tracesOf(isCurrent ? this.#history.recent.concat(rows) : rows, field, nameOf);
    const hasAllRows = this.#history.isEmpty || (isCurrent && !by && this.#history.prependTo(traces, field));
    const isByTime = traces.size === 0 || !this.#history.isEmpty || !sharesTimes(traces);
    if (!isByTime) traces.forEach((points) => points.forEach((point, at) => (point.x = at + 1)));

    this.#searchLabel.hidden = traces.size <= COLOURS && !this.#search.value;
    const wanted = this.#search.value.trim().toLowerCase();
    const names = [...traces.keys()].filter((name) => name.toLowerCase().includes(wanted)).sort(byName);
    const lines = names.slice(0, MOST_LINES).map((name) => {
      const style = this.#styles.get(name) ?? `series-${this.#styles.size % COLOURS}`;
      this.#styles.set(name, style);
      return { name: name || field.name, style, points: traces.get(name) ?? [] };
    });
    this.#drawing.element.hidden = lines.length === 0;
    const valueOf = (/** @type {import("./traces.js").Point} */ { row }) => textOf(field.of(row.data));
    if (lines.length > 0) this.#drawing.draw(lines, { label: field.name, isByTime, valueOf });
    const unlisted = lines.length - MOST_IN_KEY;
    const undrawn = names.length - lines.length;
    refresh(
      this.#key,
      ...lines.slice(0, MOST_IN_KEY).map(({ name, style }) => toned(style, `━ ${clipped(name, 60)}`)),
      unlisted > 0 && toned("faint", `and ${figure(unlisted)} more, which the pointer names`),
      undrawn > 0 && toned("warn", `Not drawn: ${counted(undrawn, "more line")}. Search for them by name.`),
      !hasAllRows && toned("warn", "Some rows that are no longer kept are not drawn."),
      lines.length === 0 && toned("faint", "No line matches."),
      toned("faint", isByTime ? "Times are UTC." : "These readings share their times, so they are drawn by number."),
    );
  }
}
