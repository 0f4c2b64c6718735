// The first page: who is out of reach, how much is waiting, and whether anything was lost.

import { every } from "./api.js";
import { html, refresh, table, tile, toned } from "./dom.js";
import { fleet } from "./fleet.js";
import { drawMap, waitingAt } from "./map.js";
import { counted, duration, figure, roundTrip, some } from "./words.js";

/** @typedef {import("./fleet.js").Provider} Provider */

/** @param {Provider[]} providers */
function tiles(providers) {
  /** @type {(count: (provider: Provider) => number | undefined) => number} */
  const total = (count) => providers.reduce((sum, provider) => sum + (count(provider) ?? 0), 0);
  /** @type {(fits: (provider: Provider) => unknown) => string[]} */
  const names = (fits) => providers.filter(fits).map(({ name }) => name);
  const [absent, holding] = [names((it) => it.isReachable === false), names((it) => it.waiting + it.guessed)];
  const [waiting, guessed] = [total((it) => it.waiting), total((it) => it.guessed)];
  const [gaps, lost] = [total((it) => it.health?.gaps), total((it) => it.health?.lost_items)];
  const unknown = absent.length > 0 ? "among those in reach" : "anywhere";
  return [
    tile(
      "Out of reach",
      `${figure(absent.length)} of ${figure(providers.length)}`,
      absent.length > 0 ? "bad" : "good",
      some(absent) || "every provider is in reach",
    ),
    tile(
      "Readings waiting",
      (guessed > 0 ? "≈ " : "") + figure(waiting + guessed),
      holding.length > 0 ? "warn" : "good",
      holding.length > 0 ? `at ${some(holding)}` : `no backlog ${unknown}`,
    ),
    tile(
      "Readings lost",
      gaps > 0 ? (lost > 0 ? figure(lost) : "?") : "0",
      gaps > 0 ? "bad" : "good",
      gaps > 0 ? `${counted(gaps, "gap")} at ${some(names((it) => it.health?.gaps))}` : "no circuit has had a gap",
    ),
    tile("Readings a second", figure(total((it) => (it.isReachable ? it.rate : 0))), "", "accepted by those in reach"),
  ];
}

/** @param {Provider} provider */
function state({ isReachable, silence, tone }) {
  if (isReachable === undefined) return toned("faint", "unknown");
  return isReachable
    ? toned("good", "in reach")
    : toned(tone, `out of reach${silence === undefined ? "" : `, heard ${duration(silence)} ago`}`);
}

/** @param {Provider} provider */
function oldest({ waiting, guessed, health, isReachable, silence = 0 }) {
  return waiting + guessed > 0 && health && duration(health.backlog_age_s + (isReachable ? 0 : silence));
}

/** @type {import("./dom.js").Column<Provider>[]} */
const COLUMNS = [
  ["Provider", ({ name }) => name],
  ["State", state],
  ["Waiting", (it) => it.health && toned(it.waiting + it.guessed > 0 ? "warn" : "", waitingAt(it)), "number"],
  ["Oldest", oldest, "number"],
  ["Gaps", ({ health }) => health && toned(health.gaps > 0 ? "bad" : "", figure(health.gaps)), "number"],
  ["Rate", ({ isReachable, rate }) => isReachable && rate !== undefined && `${figure(rate)}/s`, "number"],
  ["Round trip", (it) => roundTrip(it.roundTrip), "number"],
  [
    "Buffer",
    ({ health }) => health && `${Math.round((100 * health.buffer_bytes) / health.buffer_limit_bytes)}%`,
    "number",
  ],
  ["Home", ({ isCore, home }) => (isCore ? toned("faint", "core") : home)],
  ["To mend", ({ health }) => health?.warning?.replace(/`([^`]*)`/g, "“$1”"), "prose"],
];

/** @type {import("./main.js").Page} */
export function showNetwork(page, _, signal) {
  const [summary, map, list] = [html("div", { class: "tiles" }), html("div"), html("div")];
  const search = html("input", { type: "search", autocapitalize: "off", spellcheck: "false" });
  const key = html(
    "p",
    { class: "key faint" },
    toned("good", "■ core"),
    toned("good", "● edge"),
    toned("warn", "● backlog or warning"),
    toned("bad", "○ out of reach"),
    "A backlog that is out of reach is estimated from the last rate.",
  );
  page.append(
    summary,
    html("section", { class: "card" }, html("h1", {}, "Network"), map, key),
    html(
      "section",
      { class: "card" },
      html("div", { class: "fields" }, html("label", { class: "wide" }, "Find a provider", search)),
      list,
    ),
  );
  const draw = () => {
    const [providers, wanted] = [fleet.providers(), search.value.trim().toLowerCase()];
    if (providers.length === 0) return;
    refresh(summary, ...tiles(providers));
    refresh(map, drawMap(providers, map.clientWidth));
    refresh(
      list,
      table(
        "Providers",
        COLUMNS,
        providers.filter(({ name }) => name.toLowerCase().includes(wanted)),
        "No provider has such a name.",
        100,
      ),
    );
  };
  search.addEventListener("input", draw);
  fleet.watch(signal);
  setTimeout(draw, 150);
  every(1000, signal, draw, reportError);
}
