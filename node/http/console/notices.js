// All that makes a result incomplete or uncertain. Nothing here scrolls away, or is given up with old rows.

import { html } from "./dom.js";
import { counted, figure, moment, quoted, some } from "./words.js";

/** @typedef {import("./result.js").Line} Line */
/** @typedef {[tone: "bad" | "warn" | "faint", text: string]} Remark */

const TONES = ["bad", "warn", "faint"];
/** More remarks than this are folded away, the least serious first. */
const MOST_OPEN = 6;
const MOST_KINDS = 1000;
/** Past that many, all notices of one kind are counted together. */
const FURTHER = { producer: "further producers", reason: "various reasons", window: undefined };
const MOST_EVENTS = 200;

/** Counts the rows that are marked in some way. */
class Marks {
  lacking = 0;
  /** @type {Set<string>} */
  missing = new Set();
  partial = 0;
  provisional = 0;
  approximate = 0;
  suspect = 0;
  /** @type {number | undefined} */
  bound;

  /** @param {Line[]} rows */
  add(rows) {
    for (const row of rows) {
      if (row.missing?.length) this.lacking += 1;
      row.missing?.forEach((producer) => this.missing.add(producer));
      if (row.partial) this.partial += 1;
      if (row.final === false) this.provisional += 1;
      if (row.approximate) this.approximate += 1;
      if (row.time_suspect) this.suspect += 1;
      this.bound = row.bound ?? this.bound;
    }
    return this;
  }

  copy() {
    return Object.assign(new Marks(), this, { missing: new Set(this.missing) });
  }

  /** @returns {(Remark | false)[]} */
  remarks() {
    const rows = (/** @type {number} */ count) => counted(count, "row");
    return [
      this.lacking > 0 && ["warn", `May lack readings of ${some([...this.missing])}: ${rows(this.lacking)}.`],
      this.provisional > 0 && ["warn", `Provisional, and listed last: ${rows(this.provisional)}.`],
      this.partial > 0 && ["warn", `Partial, because the window lacks some of its time: ${rows(this.partial)}.`],
      this.approximate > 0 && ["warn", `Estimated under overload: ${rows(this.approximate)}.`],
      this.suspect > 0 && ["warn", `Dated by a clock that is wrong: ${rows(this.suspect)}.`],
      this.bound !== undefined && ["faint", `Approximate, within ${this.bound}.`],
    ];
  }
}

/**
 * What is special about one row.
 * @param {Line} row
 */
export function noteOf({ final, revision, partial, approximate, time_suspect, missing = [], error = {}, type }) {
  const notes = [
    final === false && "provisional",
    revision && `revision ${revision}`,
    partial && "partial",
    approximate && "estimated",
    time_suspect && "time suspect",
    missing.length > 0 && `may lack ${some(missing)}`,
    type === "base64" && "bytes, in Base64",
    ...Object.entries(error).map(([column, bound]) => `${column} ± ${JSON.stringify(bound)}`),
  ];
  return notes.filter(Boolean).join(", ");
}

/** @typedef {{line: Line, readings: number, hasUncounted: boolean}} Total Of the notices that are alike. */

/**
 * @param {Total} total
 * @returns {Remark}
 */
function describe({ line, readings, hasUncounted }) {
  const known = `${hasUncounted ? "at least " : ""}${counted(readings, "reading")}`;
  const amount = hasUncounted && readings === 0 ? "an unknown number of readings" : known;
  const what = `${amount}${line.producer ? ` of ${line.producer}` : ""}`;
  if (line.notice === "late") return ["bad", `Too late to be counted: ${what}.`];
  if (line.notice === "failed" && line.producer === FURTHER.producer) return ["bad", "Further windows have failed."];
  if (line.notice === "failed") {
    const failed = line.window ? `The window from ${moment(line.window.start)}` : "The query";
    return ["bad", `${failed} has failed: ${quoted(line.reason ?? "")}.`];
  }
  if (line.history) return ["warn", `No longer kept, and so not in this result: ${what} (${line.reason}).`];
  if (line.reason === "best-effort") return ["warn", `Skipped by this view, which is best-effort: ${what}.`];
  return ["bad", `Lost: ${what} (${line.reason}).`];
}

export class Notices {
  /** @type {Map<string, Total>} */
  #totals = new Map();
  #revisions = 0;
  #withdrawals = 0;
  #withdrawnProvisional = 0;
  /** By their words, since their figures change. @type {Map<string, string>} */
  #warnings = new Map();
  #marksOfGivenUp = new Marks();
  /** Producers that came and went. @type {string[]} */
  #events = [];
  #eventCount = 0;

  /** @param {Line[]} lines */
  add(lines) {
    for (const line of lines) {
      if (line.rows) {
        this.#revisions += 1;
        this.#withdrawals += Number(line.rows.length === 0);
      } else if (line.notice === "gap" || line.notice === "late" || line.notice === "failed") {
        this.#count(line);
      } else if (line.notice) {
        this.addEvent(`${line.producer} ${line.notice}`);
      }
    }
  }

  /** @param {Line} given */
  #count(given) {
    const keyOf = (/** @type {Line} */ it) =>
      JSON.stringify([it.notice, it.producer, it.reason, it.history, it.window]);
    const hasRoom = this.#totals.size < MOST_KINDS || this.#totals.has(keyOf(given));
    const line = hasRoom ? given : { ...given, ...FURTHER };
    const total = this.#totals.get(keyOf(line)) ?? { line, readings: 0, hasUncounted: false };
    total.readings += line.lost ?? line.count ?? 0;
    total.hasUncounted ||= line.lost === null;
    this.#totals.set(keyOf(line), total);
  }

  /** @param {string} text */
  addEvent(text) {
    this.#eventCount += 1;
    this.#events = [...this.#events.slice(1 - MOST_EVENTS), `${moment(Date.now()).slice(0, 19)} UTC  ${text}`];
  }

  /** @param {string[]} warnings */
  addWarnings(warnings) {
    for (const warning of warnings) this.#warnings.set(warning.replace(/\d+|s\b/g, ""), warning);
  }

  /** @param {Line[]} rows */
  addGivenUp(rows) {
    // A tracked query's old rows are no part of its answer.
    this.#marksOfGivenUp.add(rows.filter((row) => row.bound === undefined));
  }

  /** @param {number} count */
  addWithdrawnProvisional(count) {
    this.#withdrawnProvisional += count;
  }

  /**
   * Whether readings are missing from the result.
   * @param {Line[]} rows The rows that are kept.
   */
  hasGaps(rows) {
    return this.#totals.size > 0 || this.#marksOfGivenUp.lacking > 0 || rows.some((row) => row.missing?.length);
  }

  /**
   * @param {Line[]} rows The rows that are kept.
   * @param {(Remark | false)[]} current What holds for the circuit at present.
   */
  draw(rows, current) {
    const withdrawn = this.#withdrawals > 0 ? `, of which ${figure(this.#withdrawals)} withdrew all rows` : "";
    /** @type {(Remark | false)[]} */
    const candidates = [
      ...current,
      ...[...this.#totals.values()].sort((one, other) => other.readings - one.readings).map(describe),
      ...this.#marksOfGivenUp.copy().add(rows).remarks(),
      ...[...this.#warnings.values()].map(
        (warning) => /** @type {Remark} */ (["warn", `Warning: ${quoted(warning)}.`]),
      ),
      this.#withdrawnProvisional > 0 && [
        "faint",
        `Not confirmed once the producers were back, and so withdrawn: ${counted(this.#withdrawnProvisional, "provisional row")}.`,
      ],
      this.#revisions > 0 && ["warn", `Late readings caused ${counted(this.#revisions, "revision")}${withdrawn}.`],
    ];
    const remarks = candidates.filter((remark) => remark !== false);
    remarks.sort((one, other) => TONES.indexOf(one[0]) - TONES.indexOf(other[0]));
    const list = (/** @type {Remark[]} */ part) =>
      html("ul", { class: "remarks" }, ...part.map(([tone, text]) => html("li", { class: tone }, text)));
    const folded = remarks.slice(MOST_OPEN);
    const readings = [...this.#totals.values()].reduce((sum, total) => sum + total.readings, 0);
    const inAll = readings > 0 ? `; in all, this result lacks at least ${counted(readings, "reading")}` : "";
    const summary = html("summary", { class: folded[0]?.[0] }, `${counted(folded.length, "more notice")}${inAll}`);
    const events = this.#eventCount > MOST_EVENTS ? `the last ${MOST_EVENTS} of ${figure(this.#eventCount)}` : "";
    return [
      list(remarks.slice(0, MOST_OPEN)),
      html("details", { hidden: folded.length > 0 ? undefined : "" }, summary, list(folded)),
      html(
        "details",
        { hidden: this.#eventCount > 0 ? undefined : "" },
        html("summary", { class: "faint" }, `Producers joining and leaving (${events || this.#eventCount})`),
        html("pre", { class: "faint" }, this.#events.join("\n")),
      ),
    ];
  }
}
