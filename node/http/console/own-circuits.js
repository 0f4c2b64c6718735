// Opening the circuits that a page has for itself, and making sure that they are deleted.

import { Refusal, arrival, isFinal, send } from "./api.js";
import { filled } from "./dom.js";

/** @typedef {{id?: string, views?: {name: string, sql: string}[]}} Opened SQL with no SELECT gives the views. */

/** The circuit of a tab that was closed while offline is gone after this. */
export const LEASE_SECONDS = 60;
const LEASE = `${LEASE_SECONDS}s`;
/** The keys in `localStorage` of the circuits that are yet to be deleted. Any tab may finish that. */
const ABANDONED = `hourglass-abandoned ${location.pathname} `;
/** @type {Record<string, number>} */
const UNIT_SECONDS = { w: 604_800, d: 86_400, h: 3600, m: 60, s: 1 };

/**
 * @param {string} parameters
 * @param {string} type
 * @param {string} body
 * @returns {Promise<Opened>}
 */
async function post(parameters, type, body) {
  const options = { method: "POST", headers: { "Content-Type": type }, body, patience: 30_000 };
  return arrival((await send(`circuits?${parameters}`, options)).json());
}

/**
 * The `from` that begins where this one did, some seconds ago.
 * @param {string} from
 * @param {number} elapsed
 */
export function sameStart(from, elapsed) {
  if (elapsed === 0) return from;
  const part = /(\d+(?:\.\d+)?)\s*(ms|millis|[wdhms])[a-z]*\s*/gi;
  const parts = [...from.matchAll(part)];
  const words = from.replace(part, "").toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.every((word) => ["now", "accepted", "ago"].includes(word))) return from;
  const seconds = parts.map(([, count, unit]) => Number(count) * (UNIT_SECONDS[unit.toLowerCase()] ?? 0.001));
  const ago = `${Math.ceil(1000 * seconds.reduce((sum, each) => sum + each, elapsed))}ms ago`;
  // `now` takes every later reading, however it is dated.
  return parts.length === 0 || words.includes("accepted") ? `accepted ${ago}` : ago;
}

/**
 * The `until` that ends where this one did, some seconds ago.
 * @param {string} until
 * @param {number} elapsed
 */
export function sameEnd(until, elapsed) {
  const isNow = until.trim().toLowerCase() === "now";
  return isNow && elapsed > 0 ? new Date(Date.now() - 1000 * elapsed).toISOString() : until;
}

/**
 * @param {string} sql
 * @param {{from: string, until: string}} range
 */
export function openSql(sql, range) {
  return post(String(new URLSearchParams({ ...range, wait: "true", lease: LEASE })), "application/sql", sql);
}

/**
 * The circuit gets the page's lease, whatever it asks for.
 * @param {string} text
 * @param {number} elapsed The seconds since it was first opened.
 */
export async function openHcdl(text, elapsed) {
  const xml = new DOMParser().parseFromString(text.trim(), "application/xml");
  if (xml.querySelector("parsererror")) return post("", "application/xml", text);
  const circuit = xml.documentElement;
  const from = sameStart(circuit.getAttribute("from") ?? "now", elapsed);
  const until = sameEnd(circuit.getAttribute("until") ?? "", elapsed) || undefined;
  filled(circuit, { lease: LEASE, from, until }, []);
  try {
    return await post("", "application/xml", new XMLSerializer().serializeToString(circuit));
  } catch (error) {
    // The user needs the positions of the errors in the text as it was typed.
    if (error instanceof Refusal && error.faults.length > 0) return post("", "application/xml", text);
    throw error;
  }
}

/**
 * The circuit is best-effort, so that a forgotten tab fills no buffer.
 * @param {{topic: string} | {endpoint: string}} source
 * @param {string | undefined} where
 * @param {string} from
 */
export function openTail(source, where, from) {
  const xml = document.implementation.createDocument(null, null);
  /** @type {(name: string, attributes: import("./dom.js").Attributes, child?: Element) => Element} */
  const element = (name, attributes, child) => filled(xml.createElement(name), attributes, [child]);
  const producer = element("producer", { wait: "true", ...source });
  const consumer = element("consumer", {}, where ? element("filter", { where }, producer) : producer);
  const circuit = element("circuit", { lease: LEASE, delivery: "best-effort", notify: "true", from }, consumer);
  return post("", "application/xml", new XMLSerializer().serializeToString(circuit));
}

/**
 * Deletes a circuit now, or else when the node next answers.
 * @param {string} id
 */
export async function close(id) {
  localStorage.setItem(ABANDONED + id, "");
  try {
    await send(`circuits/${encodeURIComponent(id)}`, { method: "DELETE", keepalive: true });
  } catch (error) {
    if (!isFinal(error)) return;
  }
  localStorage.removeItem(ABANDONED + id);
}

export async function closeAbandoned() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(ABANDONED));
  for (const key of keys) await close(key.slice(ABANDONED.length));
}
