// What a circuit of this page's own delivers: the latest lines, and a plot of any numeric field in them.

import { Refusal, every, get, read, reasonOf } from "./api.js";
import { html, refresh, table, toned } from "./dom.js";
import { drawPlot } from "./plot.js";
import { clipped, counted } from "./words.js";

/** @typedef {import("./api.js").Line} Line */
/** @typedef {{series: string, numbers: Map<string, number>}} Sample */
/** @typedef {{producer: string, time: string, windowEnd?: string, text: string, tone: string, note: string, samples: Sample[]}} Row */

const [MOST_KEPT, MOST_SHOWN, MOST_FIELDS, MOST_CHARACTERS] = [1500, 50, 100, 500];

/**
 * By their paths, such as `position.lat`.
 * @param {unknown} value
 * @returns {[string, number][]}
 */
function numbersIn(value, path = "") {
  if (typeof value === "number") return Number.isFinite(value) ? [[path || "value", value]] : [];
  if (typeof value !== "object" || value === null) return [];
  const fields = Object.entries(value).slice(0, MOST_FIELDS);
  return fields.flatMap(([key, inner]) => numbersIn(inner, path ? `${path}.${key}` : key)).slice(0, MOST_FIELDS);
}

/**
 * A query's groups are told apart by their first text.
 * @param {unknown} row
 * @param {string} producer
 * @returns {Sample}
 */
function sampleOfRow(row, producer) {
  const isName = (/** @type {unknown} */ value) => typeof value === "string" && !/^\d{4}-\d\d-\d\dT/.test(value);
  return { series: Object.values(row ?? {}).find(isName) || producer, numbers: new Map(numbersIn(row)) };
}

/**
 * The last field of a line. It is cut from the text, since parsing it would round a long number.
 * @param {string} raw
 * @param {string} key
 */
function lastField(raw, key) {
  return clipped(raw.slice(raw.indexOf(`,"${key}":`) + key.length + 4, -1), MOST_CHARACTERS);
}

/**
 * @param {Line} line
 * @returns {Row}
 */
function rowOf(line) {
  const { raw, producer = "", time = "", data, notice, lost, reason, final, missing = [], bound, rows } = line;
  if (notice && !rows) {
    const text = [notice, typeof lost === "number" && `${counted(lost, "reading")} lost`, reason]
      .filter(Boolean)
      .join(": ");
    const tone = ["gap", "failed", "late"].includes(notice) ? "bad" : "faint";
    return { producer, time, text, tone, note: "", samples: [] };
  }
  const notes = [
    final === false && "provisional",
    rows && (rows.length > 0 ? `revision ${line.revision}` : "withdrawn"),
    line.partial && "partial",
    bound !== undefined && `within ${bound}`,
    missing.length > 0 && `without ${missing.join(", ")}`,
  ];
  const name = producer === "" || producer.includes("/$query/") ? "query" : producer;
  const samples =
    rows || line.window || name === "query"
      ? (rows ?? [data]).map((row) => sampleOfRow(row, name))
      : [{ series: producer, numbers: new Map(numbersIn(data)) }];
  return {
    producer: name,
    time: time || (line.window?.end ?? ""),
    windowEnd: line.window?.end,
    text: lastField(raw, rows ? "rows" : "data"),
    tone: "",
    note: clipped(notes.filter(Boolean).join(", "), 200),
    samples: final === false ? [] : samples,
  };
}

/**
 * A revision takes the place of its window's rows: all of them, or those of the producer that it names.
 * @param {Row[]} rows
 * @param {Line[]} lines
 */
function withLines(rows, lines) {
  let kept = [...rows];
  for (const line of lines) {
    const row = rowOf(line);
    const isReplaced = (/** @type {Row} */ old) =>
      old.windowEnd === row.windowEnd && (!line.producer || old.producer === row.producer);
    if (line.rows) kept = kept.filter((old) => !isReplaced(old));
    kept.push(row);
  }
  return kept.slice(-MOST_KEPT);
}

/** @type {import("./dom.js").Column<Row>[]} */
const COLUMNS = [
  ["Time (UTC)", ({ time }) => time.slice(11, 23)],
  ["Producer", ({ producer }) => producer],
  [
    "Data",
    ({ text, tone, note }) => html("span", { class: tone }, text, note && toned("warn", ` ${note}`)),
    "prose code",
  ],
];

/**
 * @param {HTMLElement} card
 * @param {string} id
 * @param {AbortSignal} signal
 */
export function showLines(card, id, signal) {
  const [fields, pause, plot, list] = [
    html("select"),
    html("button", { type: "button" }, "Pause"),
    html("div"),
    html("div"),
  ];
  const state = html("p", { class: "notice faint", role: "status" });
  card.replaceChildren(html("div", { class: "fields" }, html("label", {}, "Plot", fields), pause), state, plot, list);
  card.hidden = false;
  let [rows, isPaused, isChanged, offset] = [/** @type {Row[]} */ ([]), false, true, 0];
  const known = new Set();

  const draw = () => {
    const samples = rows.flatMap((row) =>
      row.samples.flatMap(({ series, numbers }) => {
        const [time, value] = [Date.parse(row.time), numbers.get(fields.value)];
        return value === undefined || Number.isNaN(time) ? [] : [{ series, time, value }];
      }),
    );
    refresh(plot, ...(samples.length > 0 ? drawPlot(fields.value, samples, plot.clientWidth) : []));
    refresh(list, table("The latest lines", COLUMNS, rows.slice(-MOST_SHOWN).reverse(), "Nothing has come yet."));
    isChanged = false;
  };
  const take = (/** @type {Line[]} */ lines) => {
    const fresh = lines.filter((line) => line.offset > offset).slice(-MOST_KEPT);
    offset = fresh.at(-1)?.offset ?? offset;
    if (isPaused) return;
    [rows, isChanged] = [withLines(rows, fresh), true];
    const samples = rows.slice(-fresh.length).flatMap((row) => row.samples);
    for (const field of samples.flatMap(({ numbers }) => [...numbers.keys()])) {
      if (known.size === MOST_FIELDS || known.has(field)) continue;
      fields.append(html("option", { value: field }, clipped(field, 40)));
      known.add(field);
    }
  };
  fields.addEventListener("change", draw);
  pause.addEventListener("click", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Go on" : "Pause";
  });
  every(300, signal, () => (isChanged ? draw() : undefined), reportError);

  const over = new AbortController();
  const running = AbortSignal.any([signal, over.signal]);
  const look = async () => {
    const { state: word, waiting_for, unreachable, warnings } = await get(`circuits/${id}`, running);
    const waits = [...waiting_for, ...unreachable].map((what) => `Waiting for ${what}.`);
    refresh(
      state,
      [word === "running" ? "Running." : `The circuit is ${word}.`, ...waits.slice(0, 5), ...warnings].join("\n"),
    );
  };
  const onError = (/** @type {unknown} */ error) => {
    refresh(state, reasonOf(error));
    if (error instanceof Refusal && error.status < 500) over.abort();
  };
  every(1000, running, look, onError);
  every(1000, running, () => read(id, running, take), onError);
  signal.addEventListener("abort", () => {
    draw();
    refresh(state, "Stopped.");
  });
}
