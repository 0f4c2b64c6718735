// Finding services by topic and predicate.

import { arrival, isFinal, send } from "./api.js";
import { addressForm, html, link, refresh, toned } from "./dom.js";
import { conditionOf, matchesTopic, predicatesInWords } from "./search.js";
import { PagedTable } from "./table.js";
import { byName, counted, quoted } from "./words.js";

/**
 * @typedef {object} Listing
 * @property {string} endpoint
 * @property {string} role
 * @property {string[]} topics
 * @property {import("./search.js").Predicates} predicates
 * @property {boolean} reachable
 * @property {boolean} ended
 */

/** A lookup goes to the registry, and may list a great many. */
const REFRESH_MS = 5000;
const PARTIAL = "This node cannot reach all of the network. Other services may exist.";
/** @type {[name: string, label: string, example: string][]} */
const FIELDS = [
  ["topic", "Topic", "ward/#"],
  ["where", "Predicates, or any words", "crew >= 2 AND town = Boston"],
];

/** @type {import("./table.js").Column<Listing>[]} */
const COLUMNS = [
  ["Service", ({ endpoint, role }) => (role === "operator" ? endpoint : link("tail", { endpoint }, endpoint))],
  [
    "State",
    ({ ended, reachable }) =>
      reachable
        ? toned(ended ? "faint" : "good", ended ? "ended" : "in reach")
        : toned("bad", ended ? "ended, out of reach" : "out of reach"),
  ],
  ["Role", ({ role }) => role],
  [
    "Topics",
    ({ topics }) => html("span", {}, ...topics.flatMap((topic) => [link("tail", { topic }, topic), " "])),
    "wraps",
  ],
  ["Predicates", ({ predicates }) => predicatesInWords(predicates), "prose"],
];

/**
 * @param {{topic: string, where?: string}} query
 * @param {AbortSignal} signal
 */
async function lookUp(query, signal) {
  const answer = await send(`services?${new URLSearchParams(query)}`, { signal });
  /** @type {Listing[]} */
  const listings = await arrival(answer.json());
  return { listings, isPartial: answer.headers.get("Hourglass-Partial") === "true" };
}

/**
 * The node tells letter cases apart, so the page compares topics and words itself.
 * @param {string} typedTopic
 * @param {string} typed
 * @param {AbortSignal} signal
 */
async function search(typedTopic, typed, signal) {
  // The node's own topics are listed only when they are named.
  const topic = typedTopic.startsWith("$") ? typedTopic.toLowerCase() : "";
  const all = await lookUp({ topic }, signal);
  const predicates = all.listings.map((listing) => listing.predicates);
  const where = conditionOf(typed, predicates);
  const { listings, isPartial } = where ? await lookUp({ topic, where }, signal) : all;
  const words = where ? [] : typed.toLowerCase().split(/\s+/);
  const matches = (/** @type {Listing} */ { endpoint, topics, predicates }) => {
    const text = [endpoint, ...topics, predicatesInWords(predicates)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word)) && topics.some((it) => matchesTopic(it, typedTopic));
  };
  const found = listings.filter(matches).sort((one, other) => byName(one.endpoint, other.endpoint));
  return { found, where, isPartial };
}

/** @type {import("./main.js").Page} */
export function showServices(page, parameters, signal, keepFresh) {
  const trouble = html("p", { class: "notice bad", role: "alert" });
  const partial = html("p", { class: "notice warn", role: "status" });
  const count = html("p", { class: "notice faint" });
  /** @type {PagedTable<Listing>} */
  const list = new PagedTable("Services", 100);
  const form = addressForm("services", parameters, FIELDS, "Search");
  page.append(
    html("section", { class: "card" }, html("h1", {}, "Services"), form, trouble, partial, count, list.element),
  );
  keepFresh(REFRESH_MS, async () => {
    try {
      const [topic, typed] = FIELDS.map(([name]) => parameters.get(name) ?? "");
      const { found, where, isPartial } = await search(topic, typed, signal);
      refresh(partial, isPartial && PARTIAL);
      refresh(count, counted(found.length, "service"), where && " where ", where && html("code", {}, where));
      list.show(COLUMNS, found, "No service matches.");
    } catch (error) {
      if (!isFinal(error) || error.status !== 400) throw error;
      refresh(trouble, quoted(error.message));
    }
  });
}
