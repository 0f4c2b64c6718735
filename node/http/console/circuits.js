// This node's circuits, and one of them as a tree on its providers.

import { get, isFinal } from "./api.js";
import { html, link, refresh, searchBox, tile, toned } from "./dom.js";
import { PagedTable, table } from "./table.js";
import { Rates, byName, clipped, counted, figure, moment, quoted, some } from "./words.js";

/** @typedef {{from: string, to: string, state: string, backlog: number, passed?: number, detail?: string}} Link */
/** @typedef {{time: string, producer: string | null, reason: string, lost: number | null, history: boolean}} Gap */
/**
 * Only the manager returns the optional fields.
 * @typedef {object} Circuit
 * @property {string} id
 * @property {string | null} name
 * @property {string} manager
 * @property {string} state
 * @property {{id: string, kind: string, provider: string, reason?: string}[]} operators
 * @property {Link[]} links
 * @property {string} [hcdl]
 * @property {string} [plan]
 * @property {number} [last_offset]
 * @property {number} [acked_offset]
 * @property {number} [gaps]
 * @property {number} [history_gaps]
 * @property {number} [lost_items]
 * @property {Gap[]} [last_gaps]
 * @property {string[]} [warnings]
 * @property {string[]} [waiting_for]
 * @property {string[]} [unreachable]
 * @property {string[]} [group_columns]
 */

const MOST_BRANCHES = 20;
const TONES = new Map(
  Object.entries({ running: "good", connected: "good", complete: "faint", starting: "faint", connecting: "faint" }),
);
const state = (/** @type {string} */ word) => toned(TONES.get(word) ?? "bad", word);
const backlogOf = (/** @type {Circuit} */ { links }) => links.reduce((sum, { backlog }) => sum + backlog, 0);
const lossesOf = (/** @type {Circuit} */ { gaps = 0, history_gaps = 0 }) => gaps - history_gaps;
const perSecond = (/** @type {number | undefined} */ rate) => (rate === undefined ? "" : `${figure(rate)}/s`);

/**
 * The sources that the manager does not hear from. It cannot know what they hold, or what they have dropped.
 * @param {Circuit} circuit
 */
function silentSources({ hcdl, links, unreachable = [] }) {
  const down = links.filter((it) => hcdl && ["connecting", "disconnected"].includes(it.state));
  return [...new Set([...unreachable, ...down.map((it) => it.from)])];
}

/** @param {Circuit} circuit */
function stateOf(circuit) {
  const down = circuit.links.filter((it) => !TONES.has(it.state)).length || silentSources(circuit).length;
  const isImpaired = circuit.state === "running" && down > 0;
  return isImpaired ? toned("warn", `running, with ${counted(down, "source")} cut off`) : state(circuit.state);
}

/** @param {Circuit} circuit */
function waitingOf(circuit) {
  const backlog = backlogOf(circuit);
  if (silentSources(circuit).length === 0) return figure(backlog);
  return backlog > 0 ? `at least ${figure(backlog)}` : "unknown";
}

/**
 * @param {Element} element Of the realized HCDL.
 * @param {Circuit} circuit
 * @param {Map<string, Link & {rate: number | undefined}>} links By their source.
 * @returns {HTMLElement}
 */
function branch(element, circuit, links) {
  const attribute = (/** @type {string} */ name) => element.getAttribute(name) ?? undefined;
  const endpoint = attribute("endpoint");
  const operator = circuit.operators.find(({ id }) => id === attribute("id"));
  const provider = operator?.provider ?? attribute("at") ?? endpoint?.split("/")[0];
  const what = [
    attribute("id"),
    endpoint !== provider && endpoint,
    attribute("where"),
    attribute("xpath"),
    !endpoint && attribute("topic"),
    element.querySelector(":scope > sql")?.textContent,
  ];
  const way = endpoint ? links.get(endpoint) : undefined;
  const below = [...element.children].filter(({ localName }) => !/^(predicate|sql|(in|out)schema\d*)$/.test(localName));
  const isUp = (/** @type {Element} */ child) =>
    [child, ...child.querySelectorAll("[endpoint]")].every((part) =>
      TONES.has(links.get(part.getAttribute("endpoint") ?? "")?.state ?? "running"),
    );
  below.sort((one, other) => Number(isUp(one)) - Number(isUp(other)));
  return html(
    "li",
    {},
    html(
      "p",
      {},
      html("strong", {}, element.localName),
      html("code", {}, clipped(what.filter(Boolean).join(" · "), 200)),
      provider && html("span", { class: "chip", title: operator?.reason }, `at ${provider}`),
      way && state(way.state),
      way && toned("faint", perSecond(way.rate)),
      way && way.backlog > 0 && toned("warn", `${figure(way.backlog)} waiting`),
    ),
    html(
      "ul",
      {},
      ...below.slice(0, MOST_BRANCHES).map((child) => branch(child, circuit, links)),
      below.length > MOST_BRANCHES &&
        html("li", {}, html("p", {}, `and ${below.length - MOST_BRANCHES} more, which are under Links`)),
    ),
  );
}

/** @param {Circuit} circuit */
function lossTile(circuit) {
  const { lost_items = 0, history_gaps = 0, last_gaps = [] } = circuit;
  const silent = silentSources(circuit);
  const unknown = silent.length > 0 && `not known while ${some(silent)} cannot be reached`;
  const gaps = lossesOf(circuit);
  if (gaps > 0) {
    const isExact = !unknown && gaps + history_gaps === last_gaps.length && last_gaps.every((it) => it.lost !== null);
    const amount = lost_items === 0 ? "some" : `${isExact ? "" : "at least "}${figure(lost_items)}`;
    return tile("Readings lost", amount, "bad", [`in ${counted(gaps, "gap")}`, unknown].filter(Boolean).join("; "));
  }
  if (unknown) return tile("Readings lost", "unknown", "warn", unknown);
  const history = history_gaps > 0 && "some of the history that it asked for was no longer kept";
  return tile("Readings lost", "none", "good", history || "no gap is reported");
}

/**
 * @param {Circuit} circuit
 * @param {Rates} rates
 */
function tiles(circuit, rates) {
  const { id, last_offset = 0, acked_offset = 0 } = circuit;
  const isSilent = silentSources(circuit).length > 0;
  const rate = rates.of(id, last_offset);
  return [
    lossTile(circuit),
    tile(
      "Waiting on links",
      waitingOf(circuit),
      isSilent || backlogOf(circuit) > 0 ? "warn" : "good",
      isSilent ? "the Network page has an estimate for each provider" : "as last heard",
    ),
    tile("Lines a second", rate === undefined ? "…" : figure(rate), "", `${figure(last_offset)} delivered in all`),
    tile("Not acknowledged", figure(last_offset - acked_offset), "", "by its application"),
  ];
}

/** @type {import("./table.js").Column<Gap>[]} */
const GAP_COLUMNS = [
  ["Producer", (it) => it.producer ?? "not known"],
  ["Readings", (it) => toned(it.history ? "" : "bad", it.lost === null ? "unknown" : figure(it.lost)), "number"],
  ["Reason", (it) => (it.history ? `${it.reason} before the circuit was made, so no loss` : it.reason), "wraps"],
  ["Reported (UTC)", (it) => moment(it.time).slice(0, 19)],
];

/**
 * @param {HTMLElement} page
 * @param {string} id
 * @returns {(circuit: Circuit) => void}
 */
function details(page, id) {
  const rates = new Rates();
  /** @type {PagedTable<Link & {rate: number | undefined}>} */
  const linkTable = new PagedTable("Links", 50);
  const above = html("div", { class: "cards" });
  const below = html("div", { class: "cards" });
  /** @type {(title: string, body: Node) => HTMLElement} */
  const card = (title, body) => html("section", { class: "card" }, html("h2", {}, title), body);
  const linkCard = card("Links", linkTable.element);

  return (circuit) => {
    const { name, hcdl, plan, gaps = 0, last_gaps = [], warnings = [], waiting_for = [] } = circuit;
    const links = circuit.links.map((it) => ({
      ...it,
      rate: it.passed === undefined ? undefined : rates.of(`${it.from} ${it.to}`, it.passed),
    }));
    const rank = (/** @type {Link} */ it) => Number(TONES.has(it.state));
    links.sort((one, other) => rank(one) - rank(other) || byName(one.from, other.from));
    const consumer = hcdl && new DOMParser().parseFromString(hcdl, "application/xml").querySelector("consumer");
    const linkFrom = new Map(links.map((it) => [it.from, it]));
    const remarks = [...warnings.map(quoted), ...waiting_for.map((what) => `Waiting for ${quoted(what)}.`)];
    const gapTitle = gaps > last_gaps.length ? `The last ${last_gaps.length} of ${figure(gaps)} gaps` : "Gaps";
    if (!linkCard.isConnected) page.replaceChildren(above, linkCard, below);
    refresh(
      above,
      html(
        "section",
        { class: "card" },
        html("h1", {}, `Circuit ${name ?? id}: `, stateOf(circuit)),
        !consumer &&
          html("p", {}, `This is only the part that runs here. The console of ${circuit.manager} has all of it.`),
        html("p", { class: "notice warn" }, remarks.join("\n")),
      ),
      hcdl && html("div", { class: "tiles" }, ...tiles(circuit, rates)),
      gaps > 0 && card(gapTitle, html("div", { class: "scroll listing" }, table(GAP_COLUMNS, last_gaps.toReversed()))),
      consumer && card("Path", html("ul", { class: "tree" }, branch(consumer, circuit, linkFrom))),
    );
    const silent = new Set(silentSources(circuit));
    /** @type {import("./table.js").Column<(typeof links)[0]>[]} */
    const columns = [
      ["From", (it) => it.from],
      ["To", (it) => it.to, "labelled"],
      ["State", (it) => state(it.state)],
      ["Rate", (it) => perSecond(it.rate), "number"],
      ["Waiting", (it) => (silent.has(it.from) ? toned("warn", "unknown") : figure(it.backlog)), "number"],
      ["Detail", (it) => it.detail && quoted(it.detail), "prose"],
    ];
    linkTable.show(columns, links, "It has none yet.");
    refresh(
      below,
      plan && card("Where the query runs", html("pre", { tabindex: 0 }, plan)),
      hcdl && card("HCDL, as realized", html("pre", { tabindex: 0 }, hcdl)),
    );
  };
}

/** @param {Circuit} circuit */
function gapsOf(circuit) {
  if (lossesOf(circuit) > 0) return toned("bad", counted(lossesOf(circuit), "gap"));
  if (!circuit.hcdl) return toned("faint", `see ${circuit.manager}`);
  return silentSources(circuit).length > 0 ? toned("warn", "unknown") : "none";
}

/**
 * @param {HTMLElement} page
 * @returns {(circuits: Circuit[]) => void}
 */
function listing(page) {
  const rates = new Rates();
  /** @type {PagedTable<Circuit & {rate: number | undefined}>} */
  const list = new PagedTable("Circuits", 100);
  /** @type {(Circuit & {rate: number | undefined})[]} */
  let all = [];
  /** @type {import("./table.js").Column<(typeof all)[0]>[]} */
  const columns = [
    ["Circuit", ({ id, name }) => link("circuits", { id }, name ?? id.slice(0, 8))],
    ["State", stateOf],
    ["Manager", (it) => it.manager, "labelled"],
    ["Links up", ({ links }) => `${links.filter((it) => TONES.has(it.state)).length} of ${links.length}`, "number"],
    ["Rate", (it) => perSecond(it.rate), "number"],
    ["Waiting", waitingOf, "number"],
    ["Losses", gapsOf, "number"],
  ];
  const draw = () => {
    const found = all.filter(({ id, name, manager }) => search.finds(`${id} ${name ?? ""} ${manager}`));
    list.show(columns, found, all.length > 0 ? "No circuit here matches." : "No circuit runs here.");
  };
  const search = searchBox("Find by name, id or manager", () => {
    list.rewind();
    draw();
  });
  page.append(
    html("section", { class: "card" }, html("h1", {}, "Circuits at this node"), search.element, list.element),
  );
  const rank = (/** @type {Circuit} */ it) =>
    lossesOf(it) > 0 ? 0 : silentSources(it).length > 0 ? 1 : it.name ? 2 : 3;
  return (circuits) => {
    all = circuits.map((it) => ({ ...it, rate: it.hcdl ? rates.of(it.id, it.last_offset ?? 0) : undefined }));
    all.sort((one, other) => rank(one) - rank(other) || byName(one.name ?? one.id, other.name ?? other.id));
    draw();
  };
}

/** @type {import("./main.js").Page} */
export function showCircuits(page, parameters, signal, keepFresh) {
  const id = parameters.get("id");
  if (!id) {
    const show = listing(page);
    return keepFresh(2000, async () => show(await get("circuits", signal)));
  }
  const show = details(page, id);
  keepFresh(1000, async () => {
    try {
      show(await get(`circuits/${encodeURIComponent(id)}`, signal));
    } catch (error) {
      if (!isFinal(error)) throw error;
      page.replaceChildren(html("p", { class: "card bad", role: "alert" }, quoted(error.message)));
    }
  });
}
