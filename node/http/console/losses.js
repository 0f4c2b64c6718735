// The readings that were lost, and marking them as seen.

import { get, reasonOf, send } from "./api.js";
import { button, html, link, refresh, tile, toned } from "./dom.js";
import { isCurrent } from "./providers.js";
import { PagedTable } from "./table.js";
import { counted, figure, moment, quoted, some } from "./words.js";

/** @typedef {import("./providers.js").Network} Network */
/**
 * @typedef {object} Loss
 * @property {string} provider
 * @property {number} id
 * @property {string | null} circuit
 * @property {string | null} circuit_name
 * @property {string | null} producer
 * @property {string} reason
 * @property {string} first
 * @property {string} last
 * @property {number} lost
 * @property {boolean} uncounted
 * @property {boolean} seen
 */

/**
 * How many readings were lost at the least. One that several circuits missed counts once.
 * @param {Loss[]} losses
 */
function leastLost(losses) {
  const sum = (/** @type {number[]} */ counts) => counts.reduce((total, count) => total + count, 0);
  const ofProducer = (/** @type {Loss[]} */ own) => {
    // A provider's count includes readings that were delivered but not acknowledged. A circuit's later count is exact.
    const isCounted = (/** @type {Loss} */ loss) =>
      !loss.circuit &&
      own.some((it) => it.circuit && it.reason === loss.reason && !it.uncounted && it.last >= loss.last);
    const byCircuit = Map.groupBy(
      own.filter((loss) => !isCounted(loss)),
      (it) => it.circuit,
    );
    return Math.max(...[...byCircuit.values()].map((each) => sum(each.map((it) => it.lost))));
  };
  return sum([...Map.groupBy(losses, (it) => it.producer).values()].map(ofProducer));
}

/**
 * The unseen losses that providers have counted and not listed.
 * @param {Network} network
 * @param {Loss[]} unseen
 */
function unlisted({ providers }, unseen) {
  return providers.reduce((sum, { summary }) => sum + (summary?.unseen_losses ?? 0), 0) - unseen.length;
}

/** @param {Network} network */
function notKnown({ providers, whole_network }) {
  // An edge's page is about that edge alone.
  const silent = providers.filter((it) => whole_network && !isCurrent(it));
  return silent.length > 0 ? `not known at ${some(silent.map(({ name }) => name))}` : "";
}

/**
 * @param {Network} network
 * @param {Loss[]} losses
 */
export function lossTile(network, losses) {
  const title = network.whole_network ? "Readings lost" : "Readings lost here";
  const unseen = losses.filter((loss) => !loss.seen);
  const unknown = notKnown(network);
  if (unseen.length === 0) {
    if (unknown) return tile(title, "unknown", "warn", `no new loss is reported; ${unknown}`);
    const seen = losses.length > 0 && "earlier losses are marked as seen";
    return tile(title, seen ? "none new" : "none", "good", seen || "no loss is reported");
  }
  const least = leastLost(unseen);
  const mayBeMore = unknown || unlisted(network, unseen) > 0 || unseen.some((loss) => loss.uncounted);
  const producers = [...new Set(unseen.flatMap((loss) => loss.producer ?? []))];
  const detail = [producers.length > 0 && `of ${some(producers)}`, unknown].filter(Boolean).join("; ");
  return tile(title, least === 0 ? "some" : `${mayBeMore ? "at least " : ""}${figure(least)}`, "bad", detail);
}

/** @type {import("./table.js").Column<Loss>[]} */
const COLUMNS = [
  ["Producer", ({ producer }) => producer ?? "not known"],
  [
    "Readings",
    ({ lost, uncounted, seen }) =>
      toned(seen ? "" : "bad", uncounted ? (lost > 0 ? `at least ${figure(lost)}` : "unknown") : figure(lost)),
    "number",
  ],
  ["Reason", ({ reason }) => reason],
  [
    "Where",
    ({ circuit, circuit_name, provider, producer }) =>
      circuit
        ? `circuit ${circuit_name ?? circuit.slice(0, 8)} at ${provider}`
        : `${producer ? "dropped " : ""}at ${provider}`,
  ],
  [
    "Reported (UTC)",
    ({ first, last }) => [...new Set([first, last].map((time) => moment(time).slice(0, 19)))].join(" to "),
    "wraps",
  ],
  [
    "Seen",
    ({ seen, provider, id }) =>
      seen ? toned("faint", "seen") : html("button", { type: "button", name: provider, value: id }, "Mark as seen"),
  ],
];

/** A table of losses, with buttons that mark them as seen. */
export class LossList {
  /** @type {Loss[]} */
  #unseen = [];
  /** @type {PagedTable<Loss>} */
  #table;
  #trouble = html("p", { class: "notice bad", role: "alert" });
  #note = html("p", { class: "notice warn" });
  #markAll = button("Mark all as seen", () => this.#mark(this.#unseen));

  /**
   * @param {HTMLElement} heading
   * @param {number} pageRows
   */
  constructor(heading, pageRows) {
    this.#table = new PagedTable("Losses", pageRows);
    const bar = html("div", { class: "bar" }, heading, this.#markAll);
    this.element = html("section", { class: "card" }, bar, this.#trouble, this.#note, this.#table.element);
    this.#markAll.hidden = true;
    this.#table.element.addEventListener("click", ({ target }) => {
      if (!(target instanceof HTMLButtonElement)) return;
      this.#mark(this.#unseen.filter(({ provider, id }) => provider === target.name && String(id) === target.value));
    });
  }

  /**
   * @param {Network} network
   * @param {Loss[]} losses
   */
  show(network, losses) {
    this.#unseen = losses.filter((loss) => !loss.seen);
    this.#markAll.hidden = this.#unseen.length < 2;
    const more = unlisted(network, this.#unseen);
    const notes = [
      notKnown(network) && `Losses are ${notKnown(network)}.`,
      more > 0 &&
        `Other providers have ${counted(more, "earlier loss")}, which are listed once you mark these as seen.`,
      !network.whole_network && "This is an edge, which lists only its own losses.",
    ];
    refresh(this.#note, notes.filter(Boolean).join("\n"));
    this.#table.show(COLUMNS, losses, "No loss is reported.");
  }

  /** @param {Loss[]} losses */
  async #mark(losses) {
    /** @type {string[]} */
    const reasons = [];
    for (const [provider, own] of Map.groupBy(losses, (loss) => loss.provider)) {
      const body = JSON.stringify({ provider, losses: own.map(({ id, lost }) => ({ id, lost })) });
      await send("losses/seen", { method: "POST", body }).catch((error) => reasons.push(quoted(reasonOf(error))));
    }
    refresh(this.#trouble, reasons.length > 0 && `Not marked: ${[...new Set(reasons)].slice(0, 3).join(". ")}.`);
  }
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<[Network, Loss[]]>}
 */
export function getNetworkAndLosses(signal) {
  return Promise.all([get("providers", signal), get("losses", signal)]);
}

/** @type {import("./main.js").Page} */
export function showLosses(page, _, signal, keepFresh) {
  const list = new LossList(html("h1", {}, "Losses"), 100);
  const help = [
    "A reading that a provider drops is listed there, and again for each circuit that then misses it. ",
    "Asking for history that is no longer kept is no loss. Each of the ",
    link("circuits", {}, "circuits"),
    " lists its latest gaps of either kind. Another provider's seen losses are listed only in its own console.",
  ];
  list.element.append(html("p", { class: "notice faint" }, ...help));
  page.append(list.element);
  keepFresh(1000, async () => list.show(...(await getNetworkAndLosses(signal))));
}
