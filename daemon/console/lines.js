// What a circuit of this page's own delivers: the latest lines, and a plot of any numeric field in them.

import { Refusal, every, get, read, reasonOf } from "./api.js";
import { html, refresh, table, toned } from "./dom.js";
import { drawPlot } from "./plot.js";
import { clipped, counted } from "./words.js";

/** @typedef {import("./api.js").Line} Line */
/** @typedef {{producer: string, series: string, time: string, text: string, tone: string, note: string, numbers: Map<string, number>}} Row */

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
 * @param {Line} line
 * @returns {Row}
 */
function rowOf({ raw, producer = "", time = "", data, notice, lost, reason, final, missing = [], bound }) {
  if (notice) {
    const text = [notice, typeof lost === "number" && `${counted(lost, "reading")} lost`, reason]
      .filter(Boolean)
      .join(": ");
    return {
      producer,
      series: producer,
      time,
      text,
      tone: ["gap", "failed", "late"].includes(notice) ? "bad" : "faint",
      note: "",
      numbers: new Map(),
    };
  }
  const notes = [
    final === false && "provisional",
    bound !== undefined && `within ${bound}`,
    missing.length > 0 && `without ${missing.join(", ")}`,
  ];
  // It is cut from the line, since parsing it would round a long number.
  const text = clipped(raw.slice(raw.indexOf(',"data":') + 8, -1), MOST_CHARACTERS);
  const numbers = new Map(final === false ? [] : numbersIn(data));
  const isRow = producer.includes("/$query/");
  // A query's groups are told apart by their first text.
  const group =
    isRow && Object.values(data ?? {}).find((value) => typeof value === "string" && !/^\d{4}-\d\d-\d\dT/.test(value));
  return {
    producer: isRow ? "query" : producer,
    series: isRow ? group || "query" : producer,
    time,
    text,
    tone: "",
    note: clipped(notes.filter(Boolean).join(", "), 200),
    numbers,
  };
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
    const samples = rows.flatMap(({ series, time, numbers }) => {
      const value = numbers.get(fields.value);
      return value === undefined || Number.isNaN(Date.parse(time)) ? [] : [{ series, time: Date.parse(time), value }];
    });
    refresh(plot, ...(samples.length > 0 ? drawPlot(fields.value, samples, plot.clientWidth) : []));
    refresh(list, table("The latest lines", COLUMNS, rows.slice(-MOST_SHOWN).reverse(), "Nothing has come yet."));
    isChanged = false;
  };
  const take = (/** @type {Line[]} */ lines) => {
    const fresh = lines.filter((line) => line.offset > offset).slice(-MOST_KEPT);
    offset = fresh.at(-1)?.offset ?? offset;
    if (isPaused) return;
    [rows, isChanged] = [[...rows, ...fresh.map(rowOf)].slice(-MOST_KEPT), true];
    for (const field of rows.slice(-fresh.length).flatMap(({ numbers }) => [...numbers.keys()])) {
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
