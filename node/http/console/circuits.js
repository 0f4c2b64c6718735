// This node's circuits, and one of them as a tree on its providers.

import { every, get, ownCircuits, reasonOf } from "./api.js";
import { html, link, refresh, table, tile, toned } from "./dom.js";
import { Rates, byName, clipped, counted, figure } from "./words.js";

/** @typedef {{from: string, to: string, state: string, backlog: number, passed?: number, detail?: string}} Link */
/** @typedef {{time: string, producer: string | null, reason: string, lost: number | null}} Gap */
/**
 * Only its manager knows those that may be absent.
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
 * @property {number} [lost_items]
 * @property {Gap[]} [last_gaps]
 * @property {string[]} [warnings]
 * @property {string[]} [waiting_for]
 */

const MOST_BRANCHES = 100;
const TONES = new Map(
  Object.entries({ running: "good", connected: "good", complete: "faint", starting: "faint", connecting: "faint" }),
);
const state = (/** @type {string} */ word) => toned(TONES.get(word) ?? "bad", word);
const backlogOf = (/** @type {Circuit} */ { links }) => links.reduce((sum, { backlog }) => sum + backlog, 0);
const perSecond = (/** @type {number | undefined} */ rate) => (rate === undefined ? "" : `${figure(rate)}/s`);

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
      below.length > MOST_BRANCHES && html("li", {}, html("p", {}, `and ${below.length - MOST_BRANCHES} more`)),
    ),
  );
}

/**
 * @param {Circuit} circuit
 * @param {Rates} rates
 */
function details(circuit, rates) {
  const { id, name, hcdl, plan, last_offset = 0, acked_offset = 0, gaps = 0, lost_items = 0 } = circuit;
  const links = circuit.links.map((it) => ({
    ...it,
    rate: it.passed === undefined ? undefined : rates.of(`${it.from} ${it.to}`, it.passed),
  }));
  links.sort(
    (one, other) =>
      Number(one.state === "connected") - Number(other.state === "connected") || byName(one.from, other.from),
  );
  const consumer = hcdl && new DOMParser().parseFromString(hcdl, "application/xml").querySelector("consumer");
  const remarks = [...(circuit.warnings ?? []), ...(circuit.waiting_for ?? []).map((what) => `waiting for ${what}`)];
  /** @type {import("./dom.js").Column<(typeof links)[0]>[]} */
  const linkColumns = [
    ["From", (it) => it.from],
    ["To", (it) => it.to],
    ["State", (it) => state(it.state)],
    ["Rate", (it) => perSecond(it.rate), "number"],
    ["Waiting", (it) => figure(it.backlog), "number"],
    ["Detail", (it) => it.detail, "prose"],
  ];
  /** @type {import("./dom.js").Column<Gap>[]} */
  const gapColumns = [
    ["Reported", (it) => it.time],
    ["Producer", (it) => it.producer],
    ["Reason", (it) => it.reason],
    ["Lost", (it) => (it.lost === null ? "unknown" : figure(it.lost)), "number"],
  ];
  /** @type {(title: string, body: Node) => HTMLElement} */
  const card = (title, body) => html("section", { class: "card" }, html("h2", {}, title), body);
  return [
    html(
      "section",
      { class: "card" },
      html("h1", {}, `Circuit ${name ?? id} `, state(circuit.state)),
      consumer
        ? html("ul", { class: "tree" }, branch(consumer, circuit, new Map(links.map((it) => [it.from, it]))))
        : html("p", {}, `This is only the part that runs here. The console of ${circuit.manager} has all of it.`),
      html("p", { class: "notice warn" }, remarks.join("\n")),
    ),
    hcdl &&
      html(
        "div",
        { class: "tiles" },
        tile("Lines a second", figure(rates.of(id, last_offset) ?? 0), "", `${figure(last_offset)} delivered in all`),
        tile("Waiting on links", figure(backlogOf(circuit)), backlogOf(circuit) > 0 ? "warn" : "good", "as last heard"),
        tile("Not acknowledged", figure(last_offset - acked_offset), "", "by its application"),
        tile(
          "Gaps",
          figure(gaps),
          gaps > 0 ? "bad" : "good",
          gaps > 0 ? `${counted(lost_items, "reading")} known to be lost` : "nothing was lost",
        ),
      ),
    gaps > 0 && card("Latest gaps", table("Gaps", gapColumns, circuit.last_gaps?.toReversed() ?? [], "")),
    plan && card("Where the query runs", html("pre", { tabindex: 0 }, plan)),
    card("Links", table("Links", linkColumns, links, "It has none yet.")),
    hcdl && card("HCDL, as realized", html("pre", { tabindex: 0 }, clipped(hcdl, 20_000))),
  ];
}

/**
 * @param {Circuit[]} circuits
 * @param {Rates} rates
 */
function listing(circuits, rates) {
  /** @type {import("./dom.js").Column<Circuit>[]} */
  const columns = [
    ["Circuit", ({ id, name }) => link("circuits", { id }, name ?? id.slice(0, 8))],
    ["State", (it) => state(it.state)],
    ["Manager", (it) => it.manager],
    ["Links up", ({ links }) => `${links.filter((it) => TONES.has(it.state)).length} of ${links.length}`, "number"],
    ["Rate", ({ id, last_offset }) => last_offset !== undefined && perSecond(rates.of(id, last_offset)), "number"],
    ["Waiting", (it) => figure(backlogOf(it)), "number"],
    ["Gaps", ({ gaps }) => gaps !== undefined && toned(gaps > 0 ? "bad" : "", figure(gaps)), "number"],
  ];
  return table("Circuits", columns, circuits, "No circuit here matches.");
}

/** @type {import("./main.js").Page} */
export function showCircuits(page, parameters, signal) {
  const [id, rates, trouble, list] = [
    parameters.get("id"),
    new Rates(),
    html("p", { class: "notice bad", role: "alert" }),
    html("div"),
  ];
  if (id) {
    const look = async () => refresh(page, ...details(await get(`circuits/${encodeURIComponent(id)}`, signal), rates));
    return void every(1000, signal, look, (error) =>
      refresh(page, html("p", { class: "card bad", role: "alert" }, reasonOf(error))),
    );
  }
  const search = html("input", { type: "search", autocapitalize: "off", spellcheck: "false" });
  page.append(
    html(
      "section",
      { class: "card" },
      html("h1", {}, "Circuits"),
      html("div", { class: "fields" }, html("label", { class: "wide" }, "Find by name, id or manager", search)),
      trouble,
      list,
    ),
  );
  const look = async () => {
    /** @type {Circuit[]} */
    const all = await get("circuits", signal);
    const wanted = all.filter(
      ({ id, name, manager }) => !ownCircuits.has(id) && `${id} ${name} ${manager}`.includes(search.value.trim()),
    );
    wanted.sort(
      (one, other) =>
        Number(!one.gaps) - Number(!other.gaps) ||
        Number(!one.name) - Number(!other.name) ||
        byName(one.name ?? one.id, other.name ?? other.id),
    );
    refresh(trouble);
    refresh(list, listing(wanted, rates));
  };
  every(2000, signal, look, (error) => refresh(trouble, reasonOf(error)));
}
