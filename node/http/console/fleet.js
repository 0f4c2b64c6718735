// What is known of each provider: this node's own status, who the registry can reach, and the readings on `$health`.

import { every, get, open, read, watching } from "./api.js";
import { Rates, byName } from "./words.js";

/**
 * @typedef {object} Health
 * @property {string} role
 * @property {string | null} home
 * @property {number} backlog_items
 * @property {number} backlog_age_s
 * @property {number} accepted_items
 * @property {number} dropped_items
 * @property {number} gaps
 * @property {number} lost_items
 * @property {number} buffer_bytes
 * @property {number} buffer_limit_bytes
 * @property {number | null} rtt_ms
 * @property {string | null} warning
 */
/** @typedef {{name: string, role: string, connected: boolean, away_s?: number | null, rtt_ms: number | null}} Peer */
/** @typedef {{health: Health, at: number, rate: number | undefined}} Heard */
/**
 * @typedef {object} Provider
 * @property {string} name
 * @property {boolean} isCore
 * @property {boolean} isSelf
 * @property {boolean | undefined} isReachable Unknown while this node is cut off itself.
 * @property {string | undefined} home
 * @property {number | null | undefined} roundTrip To its home, or for a core to this node.
 * @property {Health | undefined} health
 * @property {number | undefined} rate Readings accepted a second.
 * @property {number | undefined} silence Seconds since it was last heard.
 * @property {number | undefined} absence Seconds for which it has been out of reach, if that is known.
 * @property {number} waiting
 * @property {number} guessed What one that is out of reach has probably taken since, at its last rate.
 * @property {"good" | "warn" | "bad" | "faint"} tone
 */

/** A backlog younger than this is only on its way. */
const STALE_SECONDS = 3;
/** Readings of health cost the links, so a large network gives them less often. */
const LARGE = 100;
const TONES = ["bad", "warn", "faint", "good"];
const now = () => performance.now() / 1000;

class Fleet {
  /** @type {{name: string, role: string, home: string | null, peers: Peer[], warnings: string[]} | undefined} */
  status;
  /** @type {Map<string, {reachable: boolean, role: string}> | undefined} */
  #listed;
  /** @type {Map<string, Heard>} */
  #heard = new Map();
  #rates = new Rates();

  /** @param {AbortSignal} signal */
  watch(signal) {
    every(1000, signal, async () => {
      const status = await get("status", signal);
      const buffer = { buffer_bytes: status.buffer.used_bytes, buffer_limit_bytes: status.buffer.limit_bytes };
      this.status = status;
      this.#hear(status.name, { ...status, ...buffer, warning: status.warnings[0] ?? null }, now());
    });
    every(2000, signal, async () => {
      /** @type {{predicates: {provider: string, role: string}, reachable: boolean}[]} */
      const listings = await get("services?topic=$health", signal);
      const listed = listings.map(
        ({ predicates, reachable }) =>
          /** @type {const} */ ([predicates.provider, { reachable, role: predicates.role }]),
      );
      this.#listed = new Map([...(this.#isCutOff() ? (this.#listed ?? []) : []), ...listed]);
    });
    every(300, signal, () => this.#listed && this.#listen(signal));
  }

  /** @param {AbortSignal} page */
  async #listen(page) {
    const own = new AbortController();
    const signal = AbortSignal.any([page, own.signal]);
    document.addEventListener("visibilitychange", () => own.abort(), { signal });
    try {
      const interval = (this.#listed?.size ?? 0) > LARGE ? "5s" : "2s";
      const { id = "" } = await open(watching({ priority: "alert" }, { topic: "$health", interval }), signal);
      await read(id, signal, (lines) => {
        for (const { data, time = "" } of lines) {
          const health = /** @type {Health & {provider: string} | undefined} */ (data);
          if (health && health.provider !== this.status?.name)
            this.#hear(health.provider, health, Date.parse(time) / 1000);
        }
      });
    } finally {
      own.abort();
    }
  }

  /**
   * @param {string} name
   * @param {Health} health
   * @param {number} ownTime
   */
  #hear(name, health, ownTime) {
    this.#heard.set(name, { health, at: now(), rate: this.#rates.of(name, health.accepted_items, ownTime) });
  }

  #isCutOff() {
    return this.status?.role === "edge" && !this.status.peers.some((peer) => peer.connected);
  }

  /** Those in trouble come first. */
  providers() {
    const { status } = this;
    if (!status) return [];
    const peers = new Map(status.peers.map((peer) => [peer.name, peer]));
    const names = new Set([status.name, ...peers.keys(), ...(this.#listed?.keys() ?? [])]);
    const providers = [...names].map((name) => this.#provider(name, peers.get(name)));
    const rank = (/** @type {Provider} */ provider) => TONES.indexOf(provider.tone);
    return providers.sort((one, other) => rank(one) - rank(other) || byName(one.name, other.name));
  }

  /**
   * @param {string} name
   * @param {Peer | undefined} peer
   * @returns {Provider}
   */
  #provider(name, peer) {
    const [listed, heard, isSelf] = [this.#listed?.get(name), this.#heard.get(name), name === this.status?.name];
    const { health, rate } = heard ?? {};
    const isCore = (peer?.role ?? health?.role ?? listed?.role) === "core";
    const home = isCore
      ? undefined
      : peer?.connected
        ? this.status?.name
        : (health?.home ?? (peer && this.status?.name));
    // This node's own link shows a change sooner than the registry, unless the edge has another home.
    const isOurs = peer && (isCore || home === this.status?.name);
    const isReachable = isSelf || (isOurs ? peer.connected : this.#isCutOff() ? undefined : listed?.reachable);
    const silence = heard && now() - heard.at;
    const absence = isReachable === false ? ((isOurs ? peer.away_s : undefined) ?? silence) : undefined;
    const waiting =
      health && (isReachable === false || health.backlog_age_s >= STALE_SECONDS) ? health.backlog_items : 0;
    const guessed = isReachable === false ? Math.round((rate ?? 0) * (silence ?? 0)) : 0;
    const ownTrip = this.status?.peers.find((it) => it.name === home)?.rtt_ms;
    const roundTrip = !isReachable
      ? undefined
      : isSelf
        ? ownTrip
        : (peer?.rtt_ms ?? (isCore ? undefined : health?.rtt_ms));
    const tone =
      isReachable === false ? "bad" : !isReachable ? "faint" : waiting > 0 || health?.warning ? "warn" : "good";
    return {
      name,
      isCore,
      isSelf,
      isReachable,
      home,
      roundTrip,
      health,
      rate,
      silence,
      absence,
      waiting,
      guessed,
      tone,
    };
  }
}

/** Kept across page changes, so that the last report of an absent provider is not lost. */
export const fleet = new Fleet();
