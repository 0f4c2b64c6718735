// Writing a circuit in SQL or HCDL, seeing its errors in place, and running it.

import { Refusal, open, reasonOf } from "./api.js";
import { html, link, refresh, table } from "./dom.js";
import { showLines } from "./lines.js";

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

/** @type {import("./main.js").Page} */
export function showEditor(page, _, signal) {
  const text = html("textarea", {
    "aria-label": "SQL or HCDL",
    "aria-describedby": "faults",
    spellcheck: "false",
    autocapitalize: "off",
  });
  const [copy, trouble] = [
    html("pre", { "aria-hidden": "true" }),
    html("p", { id: "faults", class: "notice bad", role: "alert" }),
  ];
  const from = html("input", { value: "now", size: 12, autocapitalize: "off" });
  const [stop, opened] = [html("button", { type: "button", disabled: "" }, "Stop"), html("span", { class: "faint" })];
  const controls = html(
    "div",
    { class: "fields" },
    html("button", { title: "Ctrl+Enter" }, "Run"),
    stop,
    html("label", {}, "SQL reads from (now, start, 5m)", from),
    opened,
  );
  const form = html(
    "form",
    { class: "card" },
    html("h1", {}, "SQL or HCDL"),
    html("div", { class: "sheet" }, copy, text),
    controls,
    trouble,
  );
  const lines = html("section", { class: "card", hidden: "" });
  page.append(form, lines);
  let running = new AbortController();

  const mark = (/** @type {Fault[]} */ faults) => {
    refresh(copy, ...marked(text.value, faults));
    text.ariaInvalid = String(faults.length > 0);
    if (faults.length > 0) {
      text.focus();
      text.selectionStart = text.selectionEnd = spanOf(text.value, faults[0])[0];
    }
  };
  const halt = () => {
    running.abort();
    [running, stop.disabled] = [new AbortController(), true];
    refresh(opened);
  };
  const run = async () => {
    halt();
    const own = AbortSignal.any([signal, running.signal]);
    const parameters = text.value.trimStart().startsWith("<")
      ? undefined
      : { from: from.value.trim(), wait: "true", lease: "20s" };
    [lines.hidden, trouble.textContent] = [true, ""];
    try {
      const { id, views = [] } = await open(text.value, own, parameters);
      if (own.aborted) return;
      mark([]);
      [lines.hidden, stop.disabled] = [false, !id];
      if (!id)
        return lines.replaceChildren(
          table(
            "Views",
            [
              ["View", (it) => it.name],
              ["Definition", (it) => it.sql, "prose code"],
            ],
            views,
            "Done. There are no views.",
          ),
        );
      refresh(opened, "It runs while this page is open, as ", link("circuits", { id }, id.slice(0, 8)));
      opened.querySelector("a")?.setAttribute("target", "_blank");
      showLines(lines, id, own);
    } catch (error) {
      trouble.textContent = reasonOf(error);
      mark(error instanceof Refusal ? error.faults : []);
    }
  };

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
  stop.addEventListener("click", halt);
}
