// Writing a circuit in SQL or HCDL, seeing its errors in place, and running it.

import { Refusal, reasonOf } from "./api.js";
import { button, html, refresh } from "./dom.js";
import { follow, openPatiently } from "./follow.js";
import { openHcdl, openSql, sameEnd, sameStart } from "./own-circuits.js";
import { ResultView } from "./result-view.js";
import { table } from "./table.js";
import { quoted } from "./words.js";

/** @typedef {import("./api.js").Fault} Fault */

const DRAFT = "hourglass-draft";
const EXAMPLE = "SELECT provider, max(backlog_items) AS backlog\nFROM $health [RANGE BY '5 sec']\nGROUP BY provider";

/**
 * The word that an error points at. The node counts columns in code points, and a string in UTF-16 code units.
 * @param {string} text
 * @param {Fault} fault
 */
function spanOf(text, { line, column }) {
  const lines = text.split("\n");
  const before = [...lines.slice(0, line - 1), [...(lines[line - 1] ?? "")].slice(0, column - 1).join("")];
  const start = Math.min(before.join("\n").length, text.length);
  return [start, start + (/^(?:<?[\p{L}\p{N}_$]+|.)/u.exec(text.slice(start))?.[0].length ?? 0)];
}

/**
 * @param {string} text
 * @param {Fault[]} faults
 */
function marked(text, faults) {
  let done = 0;
  const spans = faults.map((fault) => spanOf(text, fault)).sort(([one], [other]) => one - other);
  const pieces = spans.flatMap(([start, end]) => {
    if (start < done) return [];
    const before = text.slice(done, start);
    done = end;
    return [before, html("mark", {}, text.slice(start, end) || " ")];
  });
  return [...pieces, `${text.slice(done)}\n`];
}

/** @param {{name: string, sql: string}[]} views */
function listOfViews(views) {
  /** @type {import("./table.js").Column<(typeof views)[0]>[]} */
  const columns = [
    ["View", ({ name }) => name],
    ["Definition", ({ sql }) => sql, "prose code"],
  ];
  const list = views.length > 0 ? table(columns, views) : "Done. There are no views.";
  return html("section", { class: "card" }, html("div", { class: "scroll listing" }, list));
}

/** @type {import("./main.js").Page} */
export function showEditor(page, _, signal) {
  const plain = { spellcheck: "false", autocapitalize: "off" };
  const text = html("textarea", { "aria-label": "SQL or HCDL", "aria-describedby": "faults", ...plain });
  const copy = html("pre", { "aria-hidden": "true" });
  const trouble = html("p", { id: "faults", class: "notice bad", role: "alert" });
  const from = html("input", { name: "from", placeholder: "now, start or 5m", ...plain });
  const until = html("input", { name: "until", placeholder: "now or a date", ...plain });
  let running = new AbortController();
  const stop = button("Stop", () => running.abort());
  const range = [html("label", { class: "half" }, "From", from), html("label", { class: "half" }, "Until", until)];
  const controls = html("div", { class: "fields" }, ...range, html("button", { title: "Ctrl+Enter" }, "Run"), stop);
  const sheet = html("div", { class: "sheet" }, copy, text);
  const form = html("form", { class: "card" }, html("h1", {}, "SQL or HCDL"), sheet, controls, trouble);
  page.append(form);
  const isHcdl = () => text.value.trimStart().startsWith("<");

  const mark = (/** @type {Fault[]} */ faults) => {
    refresh(copy, ...marked(text.value, faults));
    text.ariaInvalid = String(faults.length > 0);
    // HCDL has its range in its own attributes.
    range.forEach((label) => (label.hidden = isHcdl()));
    if (faults.length > 0) {
      text.focus();
      text.selectionStart = text.selectionEnd = spanOf(text.value, faults[0])[0];
    }
  };
  const run = async () => {
    running.abort();
    const ownRun = (running = new AbortController());
    const own = AbortSignal.any([signal, ownRun.signal]);
    const [source, start, end, isXml] = [text.value, from.value.trim(), until.value.trim(), isHcdl()];
    /** @type {import("./follow.js").Open} */
    const open = (elapsed) =>
      isXml
        ? openHcdl(source, elapsed)
        : openSql(source, { from: sameStart(start, elapsed), until: sameEnd(end, elapsed) });
    form.nextElementSibling?.remove();
    refresh(trouble);
    stop.disabled = false;
    try {
      const { id, views = [] } = await openPatiently(open, own, (reason) =>
        refresh(trouble, `Trying again: ${reason}.`),
      );
      refresh(trouble);
      if (own.aborted) return;
      mark([]);
      const view = new ResultView(false);
      page.append(id ? view.element : listOfViews(views));
      if (id) await follow(id, open, view, own);
    } catch (error) {
      if (own.aborted) return;
      refresh(trouble, quoted(reasonOf(error)));
      mark(error instanceof Refusal ? error.faults : []);
    } finally {
      if (running === ownRun) stop.disabled = true;
    }
  };

  stop.disabled = true;
  text.value = sessionStorage.getItem(DRAFT) ?? EXAMPLE;
  mark([]);
  text.addEventListener("input", () => {
    mark([]);
    sessionStorage.setItem(DRAFT, text.value);
  });
  text.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    run();
  });
}
