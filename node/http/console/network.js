// The first page: who is out of reach, how much is waiting, and what was lost.

import { get } from "./api.js";
import { html, refresh, searchBox, tile, toned } from "./dom.js";
import { LossList, getNetworkAndLosses, lossTile } from "./losses.js";
import { drawMap } from "./map.js";
import { isCurrent, totalWaiting, troubleFirst, waitingInWords } from "./providers.js";
import { PagedTable } from "./table.js";
import { clipped, counted, duration, figure, quoted, roundTrip, some } from "./words.js";

/** @typedef {import("./providers.js").Provider} Provider */
/** @typedef {import("./providers.js").Network} Network */

const names = (/** @type {Provider[]} */ providers) => some(providers.map(({ name }) => name));

/** @param {Network} network */
function reachTile({ providers, whole_network }) {
  const absent = providers.filter(({ reachable }) => reachable === false);
  if (!whole_network) {
    const home = providers.at(1);
    const isLinked = home?.reachable === true;
    return tile("Link", isLinked ? "up" : "down", isLinked ? "good" : "bad", home ? `to ${home.name}` : "to any core");
  }
  const unknown = providers.filter(({ reachable }) => reachable === null);
  const details = [names(absent), unknown.length > 0 && `not known of ${names(unknown)}`];
  return tile(
    "Out of reach",
    `${figure(absent.length)} of ${figure(providers.length)}`,
    absent.length > 0 ? "bad" : unknown.length > 0 ? "warn" : "good",
    details.filter(Boolean).join("; ") || "every provider is in reach",
  );
}

/**
 * @param {Provider[]} providers
 * @param {string} where
 */
function waitingTile(providers, where) {
  const total = totalWaiting(providers);
  const size = (/** @type {Provider} */ { waiting }) => waiting?.high ?? waiting?.low ?? 0;
  const holding = providers.filter(size).sort((one, other) => size(other) - size(one));
  const unknown = providers.filter(({ waiting }) => typeof waiting?.high !== "number");
  const details = [
    holding.length > 0 && `at ${names(holding)}`,
    unknown.length > 0 && `not known at ${names(unknown)}`,
    total.estimate && total.high !== null && "estimated for those out of reach",
  ];
  const detail = details.filter(Boolean).join("; ");
  return tile(`Readings waiting${where}`, waitingInWords(total), detail ? "warn" : "good", detail || "no backlog");
}

/**
 * @param {Network} network
 * @param {import("./losses.js").Loss[]} losses
 */
function tiles(network, losses) {
  const providers = network.whole_network ? network.providers : network.providers.slice(0, 1);
  const where = network.whole_network ? "" : " here";
  const rate = providers.filter(isCurrent).reduce((sum, { summary }) => sum + (summary?.items_a_second ?? 0), 0);
  const whose = network.whole_network ? "by those in reach, " : "";
  return [
    reachTile(network),
    waitingTile(providers, where),
    lossTile(network, losses),
    tile(`Readings a second${where}`, figure(rate), "", `accepted ${whose}over about a minute`),
  ];
}

/** @param {Provider} provider */
function state({ reachable, away_s }) {
  if (reachable === null) return toned("warn", "unknown");
  if (reachable) return toned("good", "in reach");
  return toned("bad", `out of reach${away_s === null ? "" : ` for ${duration(away_s)}`}`);
}

/** @param {Provider} provider */
function lossesOf(provider) {
  const unseen = provider.summary?.unseen_losses;
  if (unseen) return toned("bad", `${figure(unseen)} unseen`);
  return isCurrent(provider) ? "none" : toned("warn", "unknown");
}

/** @param {Provider} provider */
function warningOf(provider) {
  const { warning, warnings = 0 } = provider.summary ?? {};
  const more = warnings > 1 ? ` (and ${counted(warnings - 1, "more warning")})` : "";
  return warning && `${isCurrent(provider) ? "" : "When last heard: "}${clipped(quoted(warning), 300)}${more}`;
}

/**
 * This node's own warnings are listed in full, and not in the table.
 * @param {Provider} self
 * @param {boolean} hasWarnings
 * @returns {import("./table.js").Column<Provider>[]}
 */
function columns(self, hasWarnings) {
  /** @type {import("./table.js").Column<Provider>[]} */
  const all = [
    ["Provider", (it) => (it === self ? `${it.name} (here)` : it.name)],
    ["State", (it) => (it === self && it.role === "edge" ? toned("faint", "this edge") : state(it))],
    ["Waiting", (it) => toned(isCurrent(it) && !it.waiting?.low ? "" : "warn", waitingInWords(it.waiting)), "number"],
    ["Oldest", ({ waiting }) => typeof waiting?.oldest_s === "number" && duration(waiting.oldest_s), "number"],
    ["Losses", lossesOf, "number"],
    ["Rate", (it) => isCurrent(it) && `${figure(it.summary?.items_a_second ?? 0)}/s`, "number"],
    ["Round trip", (it) => roundTrip(it.rtt_ms), "number"],
    ["Buffer", (it) => isCurrent(it) && `${it.summary?.buffer_percent}%`, "number"],
    ["Home", ({ role, home }) => (role === "core" ? toned("faint", "a core") : home), "labelled"],
    ["To fix", (it) => (it === self ? it.summary?.warning && "See “To fix here”." : warningOf(it)), "prose"],
  ];
  return hasWarnings ? all : all.slice(0, -1);
}

/** @type {import("./main.js").Page} */
export function showNetwork(page, _, signal, keepFresh) {
  const scope = html("p", { class: "card notice faint" });
  const summary = html("div", { class: "tiles" });
  const lossList = new LossList(html("h2", {}, "Losses that nobody has seen"), 3);
  const warnings = html("section", { class: "card", hidden: "" });
  /** @type {PagedTable<Provider>} */
  const list = new PagedTable("Providers", 20);
  const map = html("div");
  /** @type {Provider[]} */
  let providers = [];
  const drawList = () => {
    const found = troubleFirst(providers).filter(({ name, home }) => search.finds(name) || search.finds(home ?? name));
    const hasWarnings = providers.slice(1).some(warningOf);
    list.show(columns(providers[0], hasWarnings), found, "No provider has such a name.");
  };
  const search = searchBox("Find by name or home", () => {
    list.rewind();
    drawList();
  });
  const key = html(
    "p",
    { class: "key" },
    toned("faint", "■ core"),
    toned("faint", "● edge"),
    toned("good", "● well"),
    toned("warn", "● backlog or warning"),
    toned("bad", "● loss"),
    toned("bad", "○ out of reach"),
    toned("faint", "○ unknown"),
  );
  const assumption = "An estimate assumes that the provider is still running, and takes readings as it did before.";
  const estimates = html("p", { class: "notice faint", hidden: "" }, assumption);
  lossList.element.hidden = true;
  page.append(
    scope,
    summary,
    lossList.element,
    html("section", { class: "card" }, html("h1", {}, "Providers"), search.element, list.element, estimates),
    warnings,
    html("section", { class: "card" }, html("h2", {}, "Links"), map, key),
  );

  keepFresh(1000, async () => {
    const [[network, losses], status] = await Promise.all([getNetworkAndLosses(signal), get("status", signal)]);
    providers = network.providers;
    const onlyOwn = "This is an edge, which knows only itself and its link. A core's console shows the whole network.";
    refresh(scope, !network.whole_network && onlyOwn);
    refresh(summary, ...tiles(network, losses));
    const unseen = losses.filter((loss) => !loss.seen);
    lossList.element.hidden = unseen.length === 0;
    lossList.show(network, unseen);
    /** @type {string[]} */
    const own = status.warnings;
    warnings.hidden = own.length === 0;
    const items = own.map((warning) => html("li", { class: "warn" }, quoted(warning)));
    refresh(warnings, html("h2", {}, "To fix here"), html("ul", { class: "remarks" }, ...items));
    search.element.hidden = providers.length <= 5;
    estimates.hidden = !providers.some(({ waiting }) => waiting?.estimate && waiting.high !== null);
    drawList();
    refresh(map, drawMap(providers, map.clientWidth));
  });
}
