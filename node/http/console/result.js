// The rows that a circuit has given, in its own order, with its revisions applied.

import { Fields } from "./fields.js";

/** @typedef {{start: string, end: string}} Span */
/**
 * A line of the circuit, as the HTTP API describes it.
 * @typedef {object} Line
 * @property {number} offset
 * @property {number} characters The length of its text.
 * @property {string | null} [producer]
 * @property {string} [topic]
 * @property {string} [epoch]
 * @property {number} [seq]
 * @property {string} [time]
 * @property {boolean} [time_suspect]
 * @property {unknown} [data]
 * @property {string} [type]
 * @property {Span} [window]
 * @property {boolean} [final]
 * @property {string[]} [missing]
 * @property {boolean} [partial]
 * @property {boolean} [approximate]
 * @property {number} [attempt]
 * @property {number} [bound]
 * @property {Record<string, number>} [error]
 * @property {string} [notice]
 * @property {number | null} [lost]
 * @property {string} [reason]
 * @property {boolean} [history]
 * @property {number} [count]
 * @property {number} [revision]
 * @property {unknown[]} [rows]
 */
/** @typedef {Line & {at: number, followsGap: boolean}} Row `at` is its time, or its window's end, in milliseconds. */
/** @typedef {{at: number, rows: Row[], isPlaced: boolean}} Revision */

/** Past either limit, the oldest rows are given up. */
const MOST_ROWS = 200_000;
const MOST_CHARACTERS = 150_000_000;

/**
 * The producer whose readings a row came from. A query that combines producers names none.
 * @param {Line} line
 */
export function producerOf({ producer }) {
  return producer && !producer.includes("/$query") ? producer : "";
}

/**
 * What a revision finds its rows by. An event's window is the microsecond of its time.
 * @param {Line} line
 */
function startOf({ window, time }) {
  return window?.start ?? time ?? "";
}

export class Result {
  fields = new Fields();
  /** How many of the oldest rows are no longer kept. */
  givenUp = 0;
  /** The same for provisional rows, which count only until they are replaced. */
  provisionalGivenUp = 0;
  /** Rises with each change. */
  version = 0;
  /** How many rows have come, those that were later replaced included. */
  arrived = 0;
  /** @type {Set<string>} */
  topics = new Set();
  hasWindows = false;
  hasProducers = false;
  /** @type {Row[]} */
  #final = [];
  /** @type {Row[]} */
  #provisional = [];
  /** By producer, among the lines that are being added. @type {Map<Line["producer"], Row>} */
  #latestFinal = new Map();
  #characters = 0;
  /** The producers whose next row comes after a gap. @type {Set<string>} */
  #interrupted = new Set();
  #onGivenUp;

  /** @param {(rows: Row[]) => void} onGivenUp */
  constructor(onGivenUp) {
    this.#onGivenUp = onGivenUp;
  }

  /** A copy, with the provisional rows last. */
  rows() {
    return this.#final.concat(this.#provisional);
  }

  get total() {
    return this.givenUp + this.provisionalGivenUp + this.#final.length + this.#provisional.length;
  }

  /** @param {Line[]} lines */
  add(lines) {
    /** By the window's start, and then by the producer or else "". @type {Map<string, Map<string, Revision>>} */
    const revisions = new Map();
    for (const line of lines) {
      if (line.notice === "gap") this.#interrupted.add(line.producer ?? "");
      if (line.rows) {
        const rows = line.rows.map((data) => this.#rowOf({ ...line, data, rows: undefined }, line.rows?.length));
        const ofWindow = (line.producer && revisions.get(startOf(line))) || new Map();
        ofWindow.set(line.producer ?? "", { at: Date.parse(line.window?.end ?? ""), rows, isPlaced: false });
        revisions.set(startOf(line), ofWindow);
      } else if (!line.notice) {
        this.#append(this.#rowOf(line));
      }
    }
    if (this.#latestFinal.size > 0) this.#endProvisional();
    if (revisions.size > 0) this.#revise(revisions);
    this.#giveUpOldest();
    this.version += 1;
  }

  /**
   * Removes the provisional rows up to this offset, and returns how many they were.
   * @param {number} offset
   */
  withdrawProvisional(offset) {
    const count = this.#provisional.length;
    this.#provisional = this.#provisional.filter((row) => row.offset > offset);
    this.version += count - this.#provisional.length;
    return count - this.#provisional.length;
  }

  /** @param {Line} line */
  #rowOf(line, rowsInLine = 1) {
    const row = /** @type {Row} */ (line);
    // A revision of an event has a window of one microsecond, and no time.
    if (row.notice && row.window && Date.parse(row.window.end) - Date.parse(row.window.start) <= 1) {
      row.time = row.window.start;
      row.window = undefined;
    }
    row.at = Date.parse(row.window?.end ?? row.time ?? "");
    row.followsGap = this.#interrupted.size > 0 && this.#interrupted.delete(row.producer ?? "");
    row.characters /= rowsInLine;
    this.arrived += 1;
    this.fields.add(row.data);
    this.hasWindows ||= row.window !== undefined;
    this.hasProducers ||= producerOf(row) !== "";
    if (row.topic && this.topics.size < 2) this.topics.add(row.topic);
    return row;
  }

  /** @param {Row} row */
  #append(row) {
    if (row.final === false) {
      if ((row.attempt ?? 0) > (this.#provisional[0]?.attempt ?? 0)) this.#provisional = [];
      this.#provisional.push(row);
      return;
    }
    if (this.#provisional.length > 0) this.#latestFinal.set(row.producer, row);
    this.#final.push(row);
    this.#characters += row.characters;
  }

  /** A window may become final with no row at all, so a later window's final row ends its provisional rows too. */
  #endProvisional() {
    const lastOffset = this.#final[this.#final.length - 1].offset;
    const isEnded = (/** @type {Row} */ row) => {
      const final = this.#latestFinal.get(row.producer);
      if (row.attempt) return row.offset < lastOffset;
      return final && final.offset > row.offset && final.at >= row.at;
    };
    this.#provisional = this.#provisional.filter((row) => !isEnded(row));
    this.#latestFinal.clear();
  }

  /**
   * A revision's rows take the place of the rows that they replace, or else go before the first later window.
   * @param {Map<string, Map<string, Revision>>} revisions
   */
  #revise(revisions) {
    const revisionOf = (/** @type {Row} */ row) => {
      const ofWindow = revisions.get(startOf(row));
      return ofWindow?.get(row.producer ?? "") ?? ofWindow?.get("");
    };
    const replaced = this.#final.flatMap((row) => {
      const revision = revisionOf(row);
      if (!revision) return row;
      const rows = revision.isPlaced ? [] : revision.rows;
      revision.isPlaced = true;
      return rows;
    });
    const all = [...revisions.values()].flatMap((ofWindow) => [...ofWindow.values()]);
    const unplaced = all.filter(({ isPlaced }) => !isPlaced).sort((one, other) => other.at - one.at);
    const takeBefore = (/** @type {number} */ at) => {
      const taken = [];
      while (unplaced.length > 0 && unplaced[unplaced.length - 1].at < at) taken.push(unplaced.pop()?.rows ?? []);
      return taken.flat();
    };
    const merged = unplaced.length > 0 ? replaced.flatMap((row) => [...takeBefore(row.at), row]) : replaced;
    this.#final = merged.concat(takeBefore(Infinity));
    this.#provisional = this.#provisional.filter((row) => !revisionOf(row));
    this.#characters = this.#final.reduce((sum, row) => sum + row.characters, 0);
  }

  #giveUpOldest() {
    let count = 0;
    while (this.#final.length - count > MOST_ROWS || this.#characters > MOST_CHARACTERS) {
      this.#characters -= this.#final[count++].characters;
    }
    if (count > 0) this.#onGivenUp(this.#final.splice(0, count));
    const provisional = this.#provisional.splice(0, this.#provisional.length - MOST_ROWS);
    this.givenUp += count;
    this.provisionalGivenUp = this.#provisional.length === 0 ? 0 : this.provisionalGivenUp + provisional.length;
  }
}
