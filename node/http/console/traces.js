// The lines of a plot: their points in time order, where they break, and how they are thinned.

import { numberIn } from "./values.js";

/** @typedef {import("./result.js").Row} Row */
/** @typedef {import("./fields.js").Field} Field */
/** @typedef {{x: number, y: number, isAfterBreak: boolean, row: Row}} Point */
/** @typedef {Map<string, Point[]>} Traces By the name of the producer or group. */

/** The steps on each side of a long one that show whether the rate has merely changed. */
const NEIGHBOURS = 5;
const MOST_BREAKS = 200;

/**
 * @param {ArrayLike<number>} values
 * @param {number[]} shares
 */
function quantiles(values, shares) {
  const sorted = Float64Array.from(values).sort();
  return shares.map((share) => sorted[Math.floor(share * (sorted.length - 1))] ?? 0);
}

/**
 * Marks the steps in time that are too long for the rate around them. Windows come at one exact rate.
 * @param {Point[]} points
 */
function markPauses(points) {
  const moved = points.flatMap((point, at) => (at > 0 && point.x > points[at - 1].x ? at : []));
  const steps = moved.map((at) => points[at].x - points[at - 1].x);
  const stride = Math.ceil(steps.length / 2000);
  const sample = steps.filter((_, at) => at % stride === 0);
  const [shortest, short, long] = quantiles(sample, [0, 0.25, 0.75]);
  const window = points[0].row.window;
  const windowStep = window && Math.min(shortest, Date.parse(window.end) - Date.parse(window.start));
  const factor = long <= 1.02 * short ? 1.75 : 4;
  const isPause = (/** @type {number} */ step, /** @type {number} */ at) => {
    if (windowStep) return step > 1.5 * windowStep;
    if (step <= factor * long) return false;
    const around = [steps.slice(Math.max(0, at - NEIGHBOURS), at), steps.slice(at + 1, at + 1 + NEIGHBOURS)];
    return around.every((side) => step > Math.min(factor, 3) * quantiles(side, [0.5])[0]);
  };
  steps.forEach((step, at) => (points[moved[at]].isAfterBreak ||= isPause(step, at)));
}

/**
 * A line breaks at a gap, at a null, and at a pause.
 * @param {Row[]} rows
 * @param {Field} field
 * @param {(row: Row) => string} nameOf
 */
export function tracesOf(rows, field, nameOf) {
  /** @type {Traces} */
  const traces = new Map();
  const interrupted = new Set();
  for (const row of rows) {
    const value = field.of(row.data);
    if (value === undefined && !row.followsGap) continue;
    const name = nameOf(row);
    const y = numberIn(value);
    if (y === undefined || Number.isNaN(row.at)) {
      interrupted.add(name);
      continue;
    }
    if (!traces.has(name)) traces.set(name, []);
    traces.get(name)?.push({ x: row.at, y, isAfterBreak: interrupted.delete(name) || row.followsGap, row });
  }
  for (const points of traces.values()) markPauses(points.sort((one, other) => one.x - other.x));
  return traces;
}

/**
 * Keeps the first, lowest, highest and last point of each stretch of this width, so that no peak is lost. A line
 * with very many breaks loses those that lie within one stretch.
 * @param {Point[]} points
 * @param {number} width
 */
export function thinned(points, width) {
  /** @type {Point[]} */
  const kept = [];
  const keepsBreaks = points.filter(({ isAfterBreak }) => isAfterBreak).length <= MOST_BREAKS;
  for (let first = 0, next = 1; first < points.length; first = next++) {
    let lowest = first;
    let highest = first;
    for (; next < points.length && points[next].x - points[first].x <= width; next++) {
      if (keepsBreaks && points[next].isAfterBreak) break;
      if (points[next].y < points[lowest].y) lowest = next;
      if (points[next].y > points[highest].y) highest = next;
    }
    const chosen = [...new Set([first, lowest, highest, next - 1])].sort((one, other) => one - other);
    kept.push(...chosen.map((at) => (at === first ? points[at] : { ...points[at], isAfterBreak: false })));
  }
  return kept;
}

/** Rows are folded in when there are this many, which is enough to tell their rate. */
const FOLDED_ROWS = 10_000;
const MOST_POINTS = 4000;
const STRETCHES = 600;
/** Of all lines and fields together. */
const MOST_TRACES = 200;

/** The thinned lines of the rows that a result has given up, so that a plot still covers its whole range. */
export class History {
  /** Given up, and not yet folded in. @type {Row[]} */
  recent = [];
  /** @type {Map<Field, Traces>} */
  #byField = new Map();
  /** The fields that have lines which were not kept. @type {Set<Field>} */
  #incomplete = new Set();
  #traceCount = 0;

  /**
   * @param {Row[]} rows
   * @param {Field[]} fields
   * @param {(row: Row) => string} nameOf
   */
  add(rows, fields, nameOf) {
    this.recent = this.recent.concat(rows);
    if (this.recent.length < FOLDED_ROWS) return;
    for (const field of fields.filter(({ isPlottable }) => isPlottable)) {
      const known = this.#byField.get(field) ?? new Map();
      this.#byField.set(field, known);
      for (const [name, points] of tracesOf(this.recent, field, nameOf)) {
        if (known.has(name) || this.#traceCount++ < MOST_TRACES) known.set(name, joined(known.get(name) ?? [], points));
        else this.#incomplete.add(field);
      }
      for (const [name, points] of known) {
        const span = points[points.length - 1].x - points[0].x;
        if (points.length > MOST_POINTS) known.set(name, thinned(points, span / STRETCHES));
      }
    }
    this.recent = [];
  }

  /**
   * Puts the history before these lines. Returns whether all of it was kept.
   * @param {Traces} traces
   * @param {Field} field
   */
  prependTo(traces, field) {
    for (const [name, points] of this.#byField.get(field) ?? [])
      traces.set(name, joined(points, traces.get(name) ?? []));
    return !this.#incomplete.has(field);
  }

  get isEmpty() {
    return this.#byField.size === 0;
  }
}

/**
 * @param {Point[]} earlier
 * @param {Point[]} later
 */
function joined(earlier, later) {
  // The later points are not thinned, so their steps show whether there is a pause between the two.
  const seam = [...earlier.slice(-1).map((point) => ({ ...point })), ...later.slice(0, 20)];
  if (seam.length > 0) markPauses(seam);
  return earlier.concat(later).sort((one, other) => one.x - other.x);
}
