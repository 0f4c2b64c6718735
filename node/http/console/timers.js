// Waiting, and doing work again and again.

const clock = new Worker("console/clock.js");
/** @type {Map<number, () => void>} */
const sleepers = new Map();
let lastId = 0;

/** @param {number} id */
function wake(id) {
  sleepers.get(id)?.();
  sleepers.delete(id);
}

clock.addEventListener("message", ({ data }) => wake(data));

/**
 * Ends on time in a hidden tab too, so that the tab keeps its circuits' leases.
 * @param {number} milliseconds
 * @returns {Promise<void>}
 */
export function sleep(milliseconds) {
  const id = ++lastId;
  clock.postMessage({ id, milliseconds });
  // The worker is not there if the network failed while the page loaded.
  setTimeout(wake, milliseconds, id);
  return new Promise((resolve) => sleepers.set(id, resolve));
}

/**
 * Does some work again and again, and rests while the tab is hidden.
 * @param {number} milliseconds
 * @param {AbortSignal} signal
 * @param {() => Promise<void> | void} work
 * @param {(error: unknown) => void} onError
 */
export async function every(milliseconds, signal, work, onError) {
  while (!signal.aborted) {
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
      continue;
    }
    try {
      await work();
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
    await sleep(milliseconds);
  }
}
