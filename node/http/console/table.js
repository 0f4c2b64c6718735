// Tables that show one page of their rows at a time. Every row can be reached.

import { button, html, refresh } from "./dom.js";
import { figure } from "./words.js";

/**
 * @template R
 * @typedef {[heading: string, cell: (row: R) => import("./dom.js").Child, kind?: string]} Column
 */

/**
 * @template R
 * @param {Column<R>[]} columns
 * @param {R[]} rows
 */
export function table(columns, rows) {
  const headings = columns.map(([heading, , kind]) =>
    html("th", { scope: "col", class: kind?.split(" ")[0] }, heading),
  );
  const line = (/** @type {R} */ row) =>
    html(
      "tr",
      {},
      ...columns.map(([heading, cell, kind]) => html("td", { class: kind, "data-heading": heading }, cell(row))),
    );
  return html("table", {}, html("thead", {}, html("tr", {}, ...headings)), html("tbody", {}, ...rows.map(line)));
}

/** @template R */
export class PagedTable {
  /** @type {Column<R>[]} */
  #columns = [];
  /** @type {R[]} */
  #rows = [];
  /** How many earlier rows there were, which are no longer kept. */
  #before = 0;
  #ifEmpty = "";
  #pageRows;
  #isData;
  /** The first row to show, counting those that are no longer kept. Infinity follows the latest rows. */
  #first = 0;
  #body;
  #position = html("span", { class: "faint" });
  #goTo = html("input", { type: "number", min: 1, placeholder: "Row", "aria-label": "Go to row" });
  #back = [button("First", () => this.#turnTo(0)), button("Previous", () => this.#turnBy(-1))];
  #on = [button("Next", () => this.#turnBy(1)), button("Last", () => this.#turnTo(Infinity))];
  #controls = html("span", { class: "controls" }, ...this.#back, ...this.#on, this.#goTo);
  #pager = html("div", { class: "pager" }, this.#position, this.#controls);

  /**
   * @param {string} label
   * @param {number} pageRows
   * @param {{isData?: boolean, followsLatest?: boolean}} options A table of data keeps its columns on a phone.
   */
  constructor(label, pageRows, { isData = false, followsLatest = false } = {}) {
    this.#pageRows = pageRows;
    this.#first = followsLatest ? Infinity : 0;
    const kind = isData ? "scroll data" : "scroll listing";
    this.#body = html("div", { class: kind, role: "region", tabindex: 0, "aria-label": label });
    this.element = html("div", {}, this.#pager, this.#body);
    this.#pager.hidden = true;
    this.#isData = isData;
    this.#goTo.addEventListener("change", () => this.#turnTo(Math.floor(this.#goTo.valueAsNumber || 1) - 1));
  }

  /**
   * @param {Column<R>[]} columns
   * @param {R[]} rows
   * @param {string} ifEmpty
   */
  show(columns, rows, ifEmpty, before = 0) {
    this.#columns = columns;
    this.#rows = rows;
    this.#ifEmpty = ifEmpty;
    this.#before = before;
    const { scrollTop, scrollHeight, clientHeight } = this.#body;
    this.#draw();
    // Do not scroll if the user has scrolled up.
    const wasAtEnd = scrollTop + clientHeight >= scrollHeight - 4;
    if (this.#first === Infinity && wasAtEnd) this.#body.scrollTop = this.#body.scrollHeight;
  }

  /** Goes back to the first page, as after a new search. */
  rewind() {
    this.#first = 0;
  }

  /** The index of the first row that is shown. */
  #start() {
    const wanted = Math.max(0, this.#first - this.#before);
    return wanted < this.#rows.length ? wanted : Math.max(0, this.#rows.length - this.#pageRows);
  }

  /** @param {number} pages */
  #turnBy(pages) {
    this.#turnTo(this.#before + Math.max(0, this.#start() + pages * this.#pageRows));
  }

  /** @param {number} first */
  #turnTo(first) {
    this.#first = first;
    this.#draw();
    this.#body.scrollTop = first === Infinity ? this.#body.scrollHeight : 0;
  }

  #draw() {
    const count = this.#rows.length;
    const start = this.#start();
    const shown = this.#rows.slice(start, start + this.#pageRows);
    const end = start + shown.length;
    const [first, last, all] = [start + 1, end, count].map((row) => figure(this.#before + row));
    const isWhole = shown.length === this.#before + count;
    refresh(this.#position, isWhole ? `${all} ${count === 1 ? "row" : "rows"}` : `Rows ${first}–${last} of ${all}`);
    this.#pager.hidden = count === 0 || (isWhole && !this.#isData);
    this.#controls.hidden = isWhole;
    this.#back.forEach((control) => (control.disabled = start === 0));
    this.#on[0].disabled = end === count;
    this.#on[1].disabled = this.#first === Infinity;
    refresh(this.#body, count > 0 ? table(this.#columns, shown) : html("p", { class: "faint" }, this.#ifEmpty));
  }
}
