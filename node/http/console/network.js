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
  const unheard = names((it) => it.isReachable === false && !it.health);
  const dropping = names((it) => it.health?.dropped_items);
  const waits = [holding.length > 0 && `at ${some(holding)}`, unheard.length > 0 && `not known at ${some(unheard)}`];
  const losses = [
    dropping.length > 0 &&
      `${counted(
        total((it) => it.health?.dropped_items),
        "reading",
      )} dropped at ${some(dropping)}`,
    lost > 0 && `${figure(lost)} missed, summed over the circuits of ${some(names((it) => it.health?.gaps))}`,
    gaps > 0 && lost === 0 && `in circuits of ${some(names((it) => it.health?.gaps))}`,
  ];
  return [
    tile(
      "Out of reach",
      `${figure(absent.length)} of ${figure(providers.length)}`,
      absent.length > 0 ? "bad" : "good",
      some(absent) || "every provider is in reach",
    ),
    tile(
      "Readings waiting",
      unheard.length > 0 && holding.length === 0
        ? "?"
        : (unheard.length > 0 ? "≥ " : guessed > 0 ? "≈ " : "") + figure(waiting + guessed),
      waits.some(Boolean) ? "warn" : "good",
      waits.filter(Boolean).join("; ") || `no backlog ${absent.length > 0 ? "as last heard" : "anywhere"}`,
    ),
    tile(
      "Losses",
      gaps > 0 ? counted(gaps, "gap") : dropping.length > 0 ? "dropping" : "none",
      losses.some(Boolean) ? "bad" : "good",
      losses.filter(Boolean).join("; ") || "no circuit has had a gap",
    ),
    tile("Readings a second", figure(total((it) => (it.isReachable ? it.rate : 0))), "", "accepted by those in reach"),
  ];
}

const quoted = (/** @type {string} */ warning) => warning.replace(/`([^`]*)`/g, "“$1”");

/** @param {Provider} provider */
function state({ isReachable, absence, tone }) {
  if (isReachable === undefined) return toned("faint", "unknown");
  return isReachable
    ? toned("good", "in reach")
    : toned(tone, `out of reach${absence === undefined ? "" : ` for ${duration(absence)}`}`);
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
  [
    "Dropped",
    ({ health }) => health && toned(health.dropped_items > 0 ? "bad" : "", figure(health.dropped_items)),
    "number",
  ],
  ["Gaps", ({ health }) => health && toned(health.gaps > 0 ? "bad" : "", figure(health.gaps)), "number"],
  ["Rate", ({ isReachable, rate }) => isReachable && rate !== undefined && `${figure(rate)}/s`, "number"],
  ["Round trip", (it) => roundTrip(it.roundTrip), "number"],
  [
    "Buffer",
    ({ health }) => health && `${Math.round((100 * health.buffer_bytes) / health.buffer_limit_bytes)}%`,
    "number",
  ],
  ["Home", ({ isCore, home }) => (isCore ? toned("faint", "core") : home)],
  ["To fix", ({ health }) => quoted(health?.warning ?? ""), "prose"],
];

/** @type {import("./main.js").Page} */
export function showNetwork(page, _, signal) {
  const [summary, map, list] = [html("div", { class: "tiles" }), html("div"), html("div")];
  const warnings = html("section", { class: "card", hidden: "" });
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
    warnings,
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
    // The first tile says who is out of reach.
    const own = fleet.status?.warnings.filter((warning) => !warning.startsWith("out of reach")) ?? [];
    warnings.hidden = own.length === 0;
    refresh(
      warnings,
      html("h2", {}, "To fix here"),
      ...own.map((it) => html("p", { class: "notice warn" }, quoted(it))),
    );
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
