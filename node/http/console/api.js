// Requests to the node. Addresses are relative, so that the console also works under a proxy's path.
//
// No request stays open. A browser has six connections to a host for all its tabs, and an open read would also go on
// renewing a lease after the page had lost its network.

import { token } from "./session.js";

/** @typedef {{line: number, column: number, message: string}} Fault */
/** @typedef {RequestInit & {headers?: Record<string, string>, patience?: number}} Options */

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

class NoAnswer extends Error {
  message = "the node does not answer";
}

/** @param {unknown} error */
export function reasonOf(error) {
  if (error instanceof Refusal || error instanceof NoAnswer) return error.message;
  reportError(error);
  return `this page has a bug (${error})`;
}

/**
 * Waits for some part of an answer.
 * @template T
 * @param {Promise<T>} part
 */
export function arrival(part) {
  return part.catch((cause) => Promise.reject(new NoAnswer(undefined, { cause })));
}

/**
 * Whether the node has refused the request, and would refuse it again.
 * @param {unknown} error
 * @returns {error is Refusal}
 */
export function isFinal(error) {
  return error instanceof Refusal && error.status < 500;
}

/**
 * @param {string} path
 * @param {Options} options `patience` is in milliseconds, and includes reading the answer.
 */
export async function send(path, { patience = 15_000, signal, ...options }) {
  const secret = token();
  const request = fetch(`v1/${path}`, {
    ...options,
    headers: { ...options.headers, ...(secret && { Authorization: `Bearer ${encodeURIComponent(secret)}` }) },
    signal: AbortSignal.any([AbortSignal.timeout(patience), ...(signal ? [signal] : [])]),
  });
  const answer = await arrival(request);
  if (!answer.ok) throw new Refusal(answer.status, await answer.json().catch(() => ({})));
  return answer;
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {number} [patience]
 */
export async function get(path, signal, patience) {
  return arrival((await send(path, { signal, patience })).json());
}
