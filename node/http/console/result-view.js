// Shows what a circuit of the page's own delivers: its state, its notices, a plot and its rows.

import { saveCsv } from "./csv.js";
import { button, html, link, refresh, toned } from "./dom.js";
import { Notices, noteOf } from "./notices.js";
import { Plot } from "./plot.js";
import { Result, producerOf } from "./result.js";
import { PagedTable } from "./table.js";
import { textOf } from "./values.js";
import { counted, figure, moment, quoted, some } from "./words.js";

/** @typedef {import("./result.js").Row} Row */
/** @typedef {import("./table.js").Column<Row>} Column */
/** @typedef {import("./follow.js").Listener} Listener */
/** @typedef {import("./notices.js").Remark} Remark */

const PAGE_ROWS = 250;
/** A longer value is folded. */
const MOST_CHARACTERS = 200;
/** Drawing takes at most one part in so many of the time. */
const DRAWING_SHARE = 6;
const SHORTEST_PAUSE_MS = 250;
/**
 * A window that becomes final with no rows sends nothing. So a provisional row is withdrawn if no final row has come
 * this long after every producer was back and had caught up.
 */
const CONFIRMATION_MS = 10_000;

/** @param {unknown} value */
function cellOf(value) {
  const text = textOf(value);
  if (value === null) return toned("faint", "null");
  if (text.length <= MOST_CHARACTERS) return text;
  return html("details", {}, html("summary", {}, `${text.slice(0, 60)}… (${counted(text.length, "character")})`), text);
}

/**
 * @param {Result} result
 * @param {boolean} hasNotes
 * @returns {Column[]}
 */
function columnsOf({ fields, hasWindows, hasProducers, topics }, hasNotes) {
  /** @type {(Column | false)[]} */
  const columns = [
    [hasWindows ? "Window from (UTC)" : "Time (UTC)", (row) => moment(row.window?.start ?? row.time ?? ""), "time"],
    hasWindows && ["To", (row) => moment(row.window?.end ?? ""), "time"],
    hasNotes && ["Note", (row) => toned("warn", noteOf(row))],
    hasProducers && ["Producer", producerOf],
    topics.size > 1 && ["Topic", (row) => row.topic],
    ...fields.all.map((field) => {
      const kind = field.hasNumbers ? "number" : "text";
      return /** @type {Column} */ ([field.name, (row) => cellOf(field.of(row.data)), kind]);
    }),
    fields.hasOthers && ["Other fields", (row) => cellOf(fields.othersOf(row.data)), "text"],
  ];
  return columns.filter((column) => column !== false);
}

/** @implements {Listener} */
export class ResultView {
  #isTail;
  #result = this.#newResult();
  #notices = new Notices();
  #plot = this.#newPlot();
  /** @type {PagedTable<Row>} */
  #table;
  /** The rows as they were when Pause was pressed. @type {{rows: Row[], total: number, arrived: number} | undefined} */
  #paused;
  /** @type {import("./circuits.js").Circuit | undefined} */
  #circuit;
  /** The providers that are not known to be in reach. @type {string[]} */
  #away = [];
  #lastOffset = 0;
  /** The last line that came while a producer was away, and when one last was. */
  #lastImpaired = { offset: 0, time: 0 };
  #isBehind = false;
  #outage = "";
  /** @type {Parameters<Listener["onEnd"]>[0] | undefined} */
  #end;
  /** When the circuit was last opened again. */
  #reopened = 0;
  #drawn = "";
  #isDrawDue = false;
  #nextDraw = 0;

  #state = html("p", { class: "state", role: "status" });
  #pause = button("Pause", () => this.#togglePause());
  #save = button("Save as CSV", () => saveCsv(this.#result, this.#caveats()));
  #showsUpdates = html("input", { type: "checkbox" });
  #updates = html(
    "label",
    { class: "check", hidden: "" },
    this.#showsUpdates,
    "List every update, and not only each group's latest",
  );
  #remarks = html("div");
  element = html("section", { class: "card result" });

  /** @param {boolean} isTail A tail follows the latest rows, and keeps them when its circuit is opened again. */
  constructor(isTail) {
    this.#isTail = isTail;
    this.#table = new PagedTable("Rows", PAGE_ROWS, { isData: true, followsLatest: isTail });
    const bar = html(
      "div",
      { class: "bar" },
      this.#state,
      html("span", { class: "controls" }, this.#pause, this.#save),
    );
    this.element.append(bar, this.#remarks, this.#plot.element, this.#updates, this.#table.element);
    this.#showsUpdates.addEventListener("input", () => this.#draw());
    new ResizeObserver(() => this.#drawSoon()).observe(this.element);
  }

  #newPlot() {
    return new Plot(() => {
      this.#drawn = "";
      this.#draw();
    });
  }

  #newResult() {
    return new Result((rows) => {
      this.#notices.addGivenUp(rows);
      this.#plot.addGivenUp(rows, this.#result.fields.all);
    });
  }

  /** @param {boolean} isAgain */
  onOpened(isAgain) {
    this.#reopened = isAgain ? Date.now() : 0;
    if (isAgain && !this.#isTail) {
      const old = this.#plot;
      this.#result = this.#newResult();
      this.#notices = new Notices();
      this.#lastImpaired = { offset: 0, time: 0 };
      this.#plot = this.#newPlot();
      old.element.replaceWith(this.#plot.element);
      if (this.#paused) this.#togglePause();
    }
    this.#drawSoon();
  }

  /** @param {import("./result.js").Line[]} lines */
  onLines(lines) {
    this.#notices.add(lines);
    this.#result.add(lines);
    this.#lastOffset = lines.at(-1)?.offset ?? this.#lastOffset;
    this.#drawSoon();
  }

  /** @type {Listener["onCircuit"]} */
  onCircuit(circuit, isBehind) {
    this.#circuit = circuit;
    this.#isBehind = isBehind;
    this.#outage = "";
    this.#plot.groupColumns = circuit.group_columns ?? [];
    this.#notices.addWarnings(circuit.warnings ?? []);
    if (circuit.unreachable?.length) this.#lastImpaired = { offset: this.#lastOffset, time: Date.now() };
    else if (isBehind || circuit.links.some(({ backlog }) => backlog > PAGE_ROWS)) this.#lastImpaired.time = Date.now();
    if (circuit.state === "running" && Date.now() - this.#lastImpaired.time > CONFIRMATION_MS) {
      this.#notices.addWithdrawnProvisional(this.#result.withdrawProvisional(this.#lastImpaired.offset));
    }
    this.#drawSoon();
  }

  /** @type {Listener["onNetwork"]} */
  onNetwork({ providers }) {
    this.#away = providers.filter(({ reachable }) => !reachable).map(({ name }) => name);
  }

  /** @param {string} reason */
  onOutage(reason) {
    this.#outage = reason;
    this.#drawSoon();
  }

  /** @type {Listener["onEnd"]} */
  onEnd(how) {
    this.#end = how;
    this.#drawSoon();
  }

  #togglePause() {
    this.#paused = this.#paused
      ? undefined
      : { rows: this.#result.rows(), total: this.#result.total, arrived: this.#result.arrived };
    this.#pause.textContent = this.#paused ? "Resume" : "Pause";
    this.#draw();
  }

  #drawSoon() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    const draw = () => {
      const start = performance.now();
      this.#isDrawDue = false;
      this.#draw();
      this.#nextDraw = start + Math.max(SHORTEST_PAUSE_MS, DRAWING_SHARE * (performance.now() - start));
    };
    // A hidden tab gets no frames, and so draws when it is shown again.
    setTimeout(() => requestAnimationFrame(draw), this.#nextDraw - performance.now());
  }

  #draw() {
    if (!this.element.isConnected) return;
    const result = this.#result;
    const live = result.rows();
    const { rows, total } = this.#paused ?? { rows: live, total: result.total };
    const answer = this.#answerIn(rows);
    const listed = this.#showsUpdates.checked ? rows : answer;
    this.#updates.hidden = answer === rows;
    refresh(this.#state, ...this.#stateInWords(answer));
    refresh(this.#remarks, ...this.#notices.draw(answer, this.#currentRemarks(rows.length, total)));
    this.#pause.hidden = this.#end !== undefined && !this.#paused;
    this.#save.disabled = live.length === 0;
    this.#plotIfChanged(rows);
    const hasNotes = listed.some(({ revision, final, partial, approximate, time_suspect, missing, error, type }) => {
      return revision || final === false || partial || approximate || time_suspect || missing?.length || error || type;
    });
    const ifEmpty = this.#end ? "There are no rows." : "No rows yet.";
    this.#table.show(columnsOf(result, hasNotes), listed, ifEmpty, listed === rows ? total - rows.length : 0);
  }

  /**
   * A tracked query's answer is the latest row of each group.
   * @param {Row[]} rows
   */
  #answerIn(rows) {
    if (rows.at(-1)?.bound === undefined) return rows;
    const keys = this.#result.fields.all.filter(({ name }) => this.#plot.groupColumns.includes(name));
    return [...new Map(rows.map((row) => [textOf(keys.map((key) => key.of(row.data))), row])).values()];
  }

  /** @param {Row[]} rows */
  #plotIfChanged(rows) {
    const version = this.#paused ? "paused" : this.#result.version;
    const wanted = JSON.stringify([version, this.#reopened, this.element.clientWidth, this.#plot.groupColumns]);
    // Until the circuit is described, its groups are not known.
    if (wanted === this.#drawn || !this.#circuit) return;
    this.#drawn = wanted;
    this.#plot.draw(rows, this.#result.fields.all, !this.#paused || this.#paused.arrived === this.#result.arrived);
  }

  /** The words that a saved file's name gets, if it is not the whole answer. */
  #caveats() {
    const isComplete = this.#end === "ended" && this.#circuit?.state === "complete" && this.#away.length === 0;
    return [
      ...(isComplete ? [] : ["so-far"]),
      ...(this.#notices.hasGaps(this.#answerIn(this.#result.rows())) ? ["with-gaps"] : []),
    ];
  }

  /** @param {Row[]} rows */
  #stateInWords(rows) {
    const { id = "", state = "starting" } = this.#circuit ?? {};
    const withGaps = this.#notices.hasGaps(rows) ? ", with readings missing" : "";
    const tone = withGaps ? "warn" : "";
    if (this.#end === "stopped") return [toned("warn", `Stopped${withGaps}. Later rows are not here.`)];
    if (this.#end === "deleted") return [toned("bad", "The circuit was deleted. Later rows are not here.")];
    if (this.#end && state === "complete" && this.#away.length > 0) {
      return [toned("warn", `Complete for the producers that are known${withGaps}.`)];
    }
    if (this.#end) return [state === "failed" ? toned("bad", "Failed.") : toned(tone, `Complete${withGaps}.`)];
    if (this.#outage) return [toned("bad", `Not up to date: ${this.#outage}. Trying again.`)];
    const isReading = this.#isBehind || state === "complete" || state === "failed";
    const word = isReading ? "Reading" : ({ starting: "Starting", incomplete: "Incomplete" }[state] ?? "Running");
    const circuit = id && link("circuits", { id }, `Circuit ${id.slice(0, 8)}`);
    if (circuit) circuit.target = "_blank";
    return [toned(state === "incomplete" ? "warn" : tone, `${word}${withGaps}. `), circuit];
  }

  /**
   * @param {number} kept
   * @param {number} total
   * @returns {(Remark | false)[]}
   */
  #currentRemarks(kept, total) {
    const { unreachable = [], waiting_for = [], links = [] } = this.#circuit ?? {};
    const backlog = this.#end || !this.#isTail ? 0 : links.reduce((sum, { backlog }) => sum + backlog, 0);
    const since = counted(this.#result.arrived - (this.#paused?.arrived ?? 0), "row");
    const away = this.#away.filter((name) => !unreachable.some((source) => source.startsWith(`${name}/`)));
    const resumed = this.#isTail ? "The tail went on where it had stopped" : "The query ran again from its start";
    return [
      kept < total && ["warn", `These are the last ${figure(kept)} of ${figure(total)} rows.`],
      unreachable.length > 0 && ["warn", `Out of reach, so readings may be missing: ${some(unreachable)}.`],
      away.length > 0 && ["warn", `Out of reach, and may have producers that are not known here: ${some(away)}.`],
      waiting_for.length > 0 && [
        "warn",
        `${this.#end ? "It has not found" : "Waiting for"} ${quoted(some(waiting_for))}.`,
      ],
      this.#paused !== undefined && ["warn", `Paused. Arrived since, and kept: ${since}.`],
      backlog > PAGE_ROWS && ["faint", `Still on the way: about ${counted(backlog, "reading")}.`],
      this.#reopened > 0 && [
        "faint",
        `${resumed}, after an outage that ended at ${moment(this.#reopened).slice(0, 19)} UTC.`,
      ],
    ];
  }
}
