// Saves a result's rows as a file, with the names that the command line gives their marks.

import { html } from "./dom.js";
import { unusedName } from "./fields.js";
import { producerOf } from "./result.js";
import { sleep } from "./timers.js";
import { textOf } from "./values.js";

/** @typedef {import("./result.js").Row} Row */
/** @typedef {[heading: string, value: (row: Row) => unknown]} Column */

const ROWS_AT_ONCE = 5000;

/** Each is left out if no row has it. @type {Column[]} */
const BEFORE = [
  ["_time", (row) => (row.window ? undefined : row.time)],
  ["_window_start", (row) => row.window?.start],
  ["_window_end", (row) => row.window?.end],
  ["_producer", (row) => producerOf(row) || undefined],
];
/** @type {Column[]} */
const AFTER = [
  ["_type", (row) => row.type],
  ["_missing", (row) => row.missing?.join(" ") || undefined],
  ["_partial", (row) => row.partial],
  ["_revision", (row) => row.revision],
  ["_approximate", (row) => row.approximate],
  ["_bound", (row) => row.bound],
  ["_error", (row) => row.error],
  ["_time_suspect", (row) => row.time_suspect],
];

/** @param {unknown} value */
function cell(value) {
  const text = value === null ? "" : textOf(value);
  // A spreadsheet would run such a cell as a formula.
  const isFormula = /^[\t\r]|^\s*[=+\-@]/.test(text) && !/^[+-]?\d*\.?\d+(e[+-]?\d+)?$/i.test(text);
  const guarded = isFormula ? `'${text}` : text;
  return /[",;\t\r\n]/.test(text) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

/**
 * The file's name says if it is not the whole answer.
 * @param {import("./result.js").Result} result
 * @param {string[]} caveats
 */
export async function saveCsv(result, caveats) {
  const { fields, total, topics } = result;
  const rows = result.rows();
  const used = (/** @type {Column[]} */ columns) =>
    columns.filter(([, value]) => rows.some((row) => value(row) !== undefined));
  /** @type {(isUsed: boolean, column: Column) => Column[]} */
  const onlyIf = (isUsed, column) => (isUsed ? [column] : []);
  const hasProvisional = rows.some((row) => row.final === false);
  const columns = [
    ...used(BEFORE),
    ...onlyIf(topics.size > 1, ["_topic", (row) => row.topic]),
    ...fields.all.map((field) => /** @type {Column} */ ([field.name, (row) => field.of(row.data)])),
    ...onlyIf(fields.hasOthers, ["_other_fields", (row) => fields.othersOf(row.data)]),
    ...onlyIf(hasProvisional, ["_final", (row) => row.final !== false]),
    ...used(AFTER),
  ];
  /** @type {string[]} */
  const headings = [];
  columns.forEach(([heading]) => headings.push(unusedName(heading, headings)));
  const parts = [`${headings.map(cell).join(",")}\r\n`];
  for (let at = 0; at < rows.length; at += ROWS_AT_ONCE) {
    const line = (/** @type {Row} */ row) => `${columns.map(([, value]) => cell(value(row))).join(",")}\r\n`;
    parts.push(
      rows
        .slice(at, at + ROWS_AT_ONCE)
        .map(line)
        .join(""),
    );
    await sleep(0);
  }
  // Excel reads UTF-8 only after a byte order mark.
  if (parts.some((part) => /\P{ASCII}/u.test(part))) parts.unshift("\ufeff");
  const name = ["rows", rows.length < total && `last-${rows.length}-of-${total}`, ...caveats];
  const href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
  html("a", { href, download: `${name.filter(Boolean).join("-")}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
