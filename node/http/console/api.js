// Talking to the node. Addresses are relative, so that the console also works under a proxy's path.

import { filled } from "./dom.js";

/** @typedef {{line: number, column: number, message: string}} Fault */
/**
 * @typedef {object} Line
 * @property {number} offset
 * @property {string} raw
 * @property {string} [producer]
 * @property {string} [time]
 * @property {unknown} [data]
 * @property {string} [notice]
 * @property {number | null} [lost]
 * @property {string} [reason]
 * @property {boolean} [final]
 * @property {string[]} [missing]
 * @property {number} [bound]
 * @property {string} [topic]
 * @property {{start: string, end: string}} [window]
 * @property {boolean} [partial]
 * @property {number} [revision]
 * @property {unknown[]} [rows]
 */

const TOKEN = "hourglass-token";
/** A page cannot keep up with a fast topic, and shows only the last lines anyway. */
const MOST_LINES_AT_ONCE = 2000;
/** The circuits that this page has open for itself. */
export const ownCircuits = /** @type {Set<string>} */ (new Set());

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {{detail?: string, faults?: Fault[]}} problem
   */
  constructor(status, problem) {
    super(problem.detail ?? `the node answered ${status}`);
    this.status = status;
    this.faults = problem.faults ?? [];
  }
}

/** @param {string} token */
export function signIn(token) {
  sessionStorage.setItem(TOKEN, token);
}

export function isSignedIn() {
  return sessionStorage.getItem(TOKEN) !== null;
}

/** @param {unknown} error */
export function reasonOf(error) {
  return error instanceof Refusal ? error.message : "the node does not answer";
}

/**
 * @param {string} path
 * @param {RequestInit & {headers?: Record<string, string>}} request
 */
async function send(path, request) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = { ...request.headers, ...(token && { Authorization: `Bearer ${encodeURIComponent(token)}` }) };
  const answer = await fetch(`v1/${path}`, { ...request, headers });
  if (!answer.ok) throw new Refusal(answer.status, await answer.json().catch(() => ({})));
  return answer;
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function get(path, signal, patience = 15_000) {
  return (await send(path, { signal: AbortSignal.any([signal, AbortSignal.timeout(patience)]) })).json();
}

/**
 * Does some work again and again, and rests while the tab is hidden.
 * @param {number} milliseconds
 * @param {AbortSignal} signal
 * @param {() => Promise<void> | void} work
 * @param {(error: unknown) => void} onError
 */
export async function every(milliseconds, signal, work, onError = () => {}) {
  while (!signal.aborted) {
    try {
      if (!document.hidden) await work();
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

/**
 * A best-effort circuit of one topic, so that a forgotten tab fills no buffer.
 * @param {import("./dom.js").Attributes} circuit
 * @param {import("./dom.js").Attributes} producer
 * @param {string} [where]
 */
export function watching(circuit, producer, where) {
  const xml = document.implementation.createDocument(null, null);
  /** @type {(name: string, attributes: import("./dom.js").Attributes, child?: Element) => Element} */
  const element = (name, attributes, child) => filled(xml.createElement(name), attributes, [child]);
  const source = element("producer", { wait: "true", ...producer });
  const consumer = element("consumer", {}, where ? element("filter", { where }, source) : source);
  return new XMLSerializer().serializeToString(
    element("circuit", { lease: "20s", delivery: "best-effort", ...circuit }, consumer),
  );
}

/**
 * Opens a circuit, which is deleted when `signal` fires. Returns the views instead if the SQL has no SELECT.
 * @param {string} text
 * @param {AbortSignal} signal
 * @param {Record<string, string>} [sqlParameters]
 * @returns {Promise<{id?: string, views?: {name: string, sql: string}[]}>}
 */
export async function open(text, signal, sqlParameters) {
  const headers = { "Content-Type": sqlParameters ? "application/sql" : "application/xml" };
  const opened = await (
    await send(`circuits?${new URLSearchParams(sqlParameters)}`, { method: "POST", headers, body: text })
  ).json();
  if (opened.id) {
    ownCircuits.add(opened.id);
    const close = () => send(`circuits/${opened.id}`, { method: "DELETE", keepalive: true }).catch(() => {});
    if (signal.aborted) close();
    else signal.addEventListener("abort", close);
  }
  return opened;
}

/**
 * Reads and acknowledges a circuit's lines until the stream ends.
 * @param {string} id
 * @param {AbortSignal} signal
 * @param {(lines: Line[]) => void} take
 */
export async function read(id, signal, take) {
  const reader = (await send(`circuits/${id}/items`, { signal })).body
    ?.pipeThrough(new TextDecoderStream())
    .getReader();
  let [rest, offset, acknowledged] = ["", 0, 0];
  const acknowledging = setInterval(() => {
    if (offset === acknowledged) return;
    acknowledged = offset;
    send(`circuits/${id}/ack`, { method: "POST", body: JSON.stringify({ offset }), signal }).catch(() => {});
  }, 2000);
  try {
    for (let chunk = await reader?.read(); chunk && !chunk.done; chunk = await reader?.read()) {
      const texts = (rest + chunk.value).split("\n");
      rest = texts.pop() ?? "";
      const lines = texts
        .filter(Boolean)
        .slice(-MOST_LINES_AT_ONCE)
        .map((raw) => ({ ...JSON.parse(raw), raw }));
      offset = lines.at(-1)?.offset ?? offset;
      take(lines);
    }
  } finally {
    clearInterval(acknowledging);
  }
}
