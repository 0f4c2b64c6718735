// Reads a circuit of the page's own until it ends, through outages of the network and of the node.

import { Refusal, arrival, get, isFinal, reasonOf, send } from "./api.js";
import { LEASE_SECONDS, close } from "./own-circuits.js";
import { sleep } from "./timers.js";
import { parseLine } from "./values.js";

/** @typedef {import("./circuits.js").Circuit} Circuit */
/** @typedef {import("./result.js").Line} Line */
/**
 * Opens the circuit. The arguments are 0 the first time. After that they are the seconds since the first time, and the
 * seconds since the page last had all that the node had, if it ever did.
 * @typedef {(elapsed: number, behind: number | undefined) => Promise<import("./own-circuits.js").Opened>} Open
 */
/**
 * @typedef {object} Listener
 * @property {(isAgain: boolean) => void} onOpened
 * @property {(lines: Line[]) => void} onLines
 * @property {(circuit: Circuit, isBehind: boolean) => void} onCircuit
 * @property {(network: import("./providers.js").Network) => void} onNetwork
 * @property {(reason: string) => void} onOutage
 * @property {(how: "ended" | "stopped" | "deleted") => void} onEnd
 */

const PAUSE_MS = 400;
const HIDDEN_PAUSE_MS = 2000;
/** A circuit's description is large if it has many producers. */
const DESCRIBE_MS = 1200;
const NETWORK_MS = 5000;
/** After this long, a read gives its connection up to other requests. */
const TURN_MS = 700;
/** So many lines are taken between two chances for the browser to draw. */
const BATCH_LINES = 2000;

const secondsSince = (/** @type {number} */ time) => Math.max(0.001, (Date.now() - time) / 1000);

/** The page's position in one circuit. */
class Reader {
  #offset = 0;
  #acknowledged = 0;
  /** @type {Record<string, string>} */
  #headers = {};

  /** @param {string} id */
  constructor(id) {
    this.id = id;
  }

  /** @param {Circuit} circuit */
  hasAllOf({ last_offset = 0 }) {
    return this.#offset >= last_offset;
  }

  /**
   * Reads for one turn. Returns whether there was anything.
   * @param {AbortSignal} signal
   * @param {(lines: Line[]) => void} take
   */
  async read(signal, take) {
    const before = this.#offset;
    const turn = new AbortController();
    const path = `circuits/${this.id}/items?follow=false&after=${before}`;
    const answer = await send(path, { signal: AbortSignal.any([signal, turn.signal]), headers: this.#headers });
    this.#headers = { "Hourglass-Log": answer.headers.get("Hourglass-Log") ?? "" };
    const chunks = answer.body?.pipeThrough(new TextDecoderStream()).getReader();
    const endOfTurn = performance.now() + TURN_MS;
    let rest = "";
    while (this.#offset === before || performance.now() < endOfTurn) {
      const chunk = chunks && (await arrival(chunks.read()));
      if (!chunk || chunk.done) break;
      const texts = (rest + chunk.value).split("\n");
      rest = texts.pop() ?? "";
      for (let at = 0; at < texts.length && !signal.aborted; at += BATCH_LINES) {
        const lines = texts
          .slice(at, at + BATCH_LINES)
          .filter(Boolean)
          .map(parseLine);
        this.#offset = lines.at(-1)?.offset ?? this.#offset;
        take(lines);
        await sleep(0);
      }
    }
    turn.abort();
    return this.#offset > before;
  }

  /** @param {AbortSignal} signal */
  async acknowledge(signal) {
    const offset = this.#offset;
    if (offset === this.#acknowledged) return;
    const body = JSON.stringify({ offset });
    await send(`circuits/${this.id}/ack`, { method: "POST", body, headers: this.#headers, signal });
    this.#acknowledged = offset;
  }
}

/**
 * Opens a circuit as soon as the node answers. It throws if the node refuses.
 * @param {Open} open
 * @param {AbortSignal} signal
 * @param {(reason: string) => void} onOutage
 * @returns {Promise<import("./own-circuits.js").Opened>}
 */
export async function openPatiently(open, signal, onOutage) {
  while (!signal.aborted) {
    try {
      const opened = await open(0, 0);
      if (!signal.aborted) return opened;
      if (opened.id) close(opened.id);
    } catch (error) {
      if (isFinal(error)) throw error;
      onOutage(reasonOf(error));
      await sleep(HIDDEN_PAUSE_MS);
    }
  }
  return {};
}

/**
 * The circuit is deleted when it has ended, or when `signal` fires. If its lease has lapsed, it is opened again.
 * @param {string} id
 * @param {Open} open
 * @param {Listener} listener
 * @param {AbortSignal} signal
 */
export async function follow(id, open, listener, signal) {
  const began = Date.now();
  /** @type {Reader | undefined} */
  let reader = new Reader(id);
  /** @type {number | undefined} */
  let caughtUp;
  let described = 0;
  let surveyed = 0;
  let answered = began;
  let hasHadOutage = false;
  const end = (/** @type {Parameters<Listener["onEnd"]>[0]} */ how) => {
    signal.removeEventListener("abort", stop);
    if (reader) close(reader.id);
    listener.onEnd(how);
  };
  const stop = () => end("stopped");
  signal.addEventListener("abort", stop);
  listener.onOpened(false);

  while (!signal.aborted) {
    let hasMore = false;
    try {
      if (!reader) {
        const opened = await open(secondsSince(began), caughtUp && secondsSince(caughtUp));
        reader = new Reader(opened.id ?? "");
        if (signal.aborted) return close(reader.id);
        listener.onOpened(true);
      }
      const asked = Date.now();
      hasMore = (await reader.read(signal, (lines) => listener.onLines(lines))) && Date.now() - asked > TURN_MS;
      if (hasMore || Date.now() - described > DESCRIBE_MS) {
        await reader.acknowledge(signal);
        /** @type {Circuit} */
        const circuit = await get(`circuits/${reader.id}`, signal);
        described = Date.now();
        if (described - surveyed > NETWORK_MS) {
          listener.onNetwork(await get("providers", signal));
          surveyed = described;
        }
        listener.onCircuit(circuit, hasMore);
        if (["complete", "failed"].includes(circuit.state)) {
          if (reader.hasAllOf(circuit)) return end("ended");
          hasMore = true;
          described = 0;
        }
        if (!hasMore && circuit.links.every((link) => link.backlog === 0)) caughtUp = asked;
      }
      answered = Date.now();
      hasHadOutage = false;
    } catch (error) {
      if (signal.aborted) return;
      const isGone = reader && error instanceof Refusal && [404, 409, 410].includes(error.status);
      if (isGone && !hasHadOutage && secondsSince(answered) < LEASE_SECONDS) return end("deleted");
      if (reader && isGone) {
        close(reader.id);
        reader = undefined;
      }
      hasHadOutage = true;
      described = 0;
      listener.onOutage(reasonOf(error));
    }
    await sleep(hasMore ? 0 : document.hidden || hasHadOutage ? HIDDEN_PAUSE_MS : PAUSE_MS);
  }
}
