// What the node knows of each provider, and how sure that is.

import { byName, figure } from "./words.js";

/** @typedef {{low: number, high: number | null, estimate: boolean, oldest_s?: number | null}} Waiting */
/**
 * @typedef {object} Summary
 * @property {number} items_a_second
 * @property {number} buffer_percent
 * @property {number} unseen_losses
 * @property {string[]} unlinked_cores
 * @property {number} warnings
 * @property {string | null} warning
 */
/**
 * @typedef {object} Provider
 * @property {string} name
 * @property {"core" | "edge"} role
 * @property {string | null} home
 * @property {boolean | null} reachable
 * @property {number | null} away_s
 * @property {number | null} rtt_ms
 * @property {Waiting | null} waiting
 * @property {Summary | null} summary
 */
/** @typedef {{whole_network: boolean, providers: Provider[]}} Network The node itself comes first. */

/**
 * Whether what is known of a provider holds now.
 * @param {Provider} provider
 */
export function isCurrent({ reachable, waiting }) {
  return reachable === true && waiting !== null;
}

/** @param {Provider} provider */
export function toneOf(provider) {
  const { reachable, waiting, summary } = provider;
  if (reachable === false || summary?.unseen_losses) return "bad";
  if (!isCurrent(provider)) return "faint";
  return waiting?.low || summary?.warnings ? "warn" : "good";
}

/** @param {Provider[]} providers */
export function troubleFirst(providers) {
  const tones = ["bad", "faint", "warn", "good"];
  const rank = (/** @type {Provider} */ it) => (it.summary?.unseen_losses ? -1 : tones.indexOf(toneOf(it)));
  return providers.toSorted((one, other) => rank(one) - rank(other) || byName(one.name, other.name));
}

/**
 * An estimate has two digits that mean something.
 * @param {number} number
 * @param {(number: number) => number} round
 */
function rough(number, round) {
  const unit = 10 ** Math.max(0, String(Math.round(number)).length - 2);
  return figure(round(number / unit) * unit);
}

/** @param {Waiting | null} waiting */
export function waitingInWords(waiting) {
  if (!waiting || (waiting.high === null && waiting.low === 0)) return "unknown";
  const { low, high, estimate } = waiting;
  if (high === null) return `at least ${rough(low, Math.floor)}`;
  if (!estimate) return figure(low);
  if (high === 0) return "probably 0";
  const isSteady = low > 0 && high <= 1.5 * low + 5;
  return isSteady
    ? `about ${rough((low + high) / 2, Math.round)}`
    : `${rough(low, Math.floor)} to ${rough(high, Math.ceil)}`;
}

/**
 * @param {Provider[]} providers
 * @returns {Waiting}
 */
export function totalWaiting(providers) {
  const each = providers.map(({ waiting }) => waiting);
  const isBounded = each.every((waiting) => typeof waiting?.high === "number");
  return {
    low: each.reduce((sum, waiting) => sum + (waiting?.low ?? 0), 0),
    high: isBounded ? each.reduce((sum, waiting) => sum + (waiting?.high ?? 0), 0) : null,
    estimate: each.some((waiting) => waiting?.estimate),
  };
}
