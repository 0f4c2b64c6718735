// A live tail of a topic or of one service.

import { open, reasonOf, watching } from "./api.js";
import { addressForm, html, refresh } from "./dom.js";
import { showLines } from "./lines.js";

/** @type {import("./main.js").Page} */
export function showTail(page, parameters, signal) {
  const [trouble, lines] = [
    html("p", { class: "notice bad", role: "alert" }),
    html("section", { class: "card", hidden: "" }),
  ];
  /** @type {[string, string, string][]} */
  const fields = [
    ["topic", "Topic", "vitals"],
    ["endpoint", "Or one service", "amb-7/oximeter"],
    ["where", "Only where", "spo2 < 90"],
    ["from", "From", "now, start or 5m"],
  ];
  page.append(
    html(
      "section",
      { class: "card" },
      html("h1", {}, "Tail"),
      addressForm("tail", parameters, fields, "Watch"),
      trouble,
    ),
    lines,
  );
  const [topic, endpoint, where, from] = fields.map(([name]) => parameters.get(name) || undefined);
  if (!topic && !endpoint) return;
  open(watching({ from, notify: "true" }, endpoint ? { endpoint } : { topic }, where), signal).then(
    ({ id = "" }) => showLines(lines, id, signal),
    // The positions of the errors are in HCDL that the user never saw.
    (error) => refresh(trouble, error.faults?.[0]?.message ?? reasonOf(error)),
  );
}
