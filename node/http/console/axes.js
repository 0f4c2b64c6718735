// The ticks of a plot's axes. No two labels of an axis are the same.

import { moment } from "./words.js";

/** @typedef {{at: number, lines: string[]}} Tick */

const SECOND = 1000;
const MINUTE = 60 * SECOND;
const HOUR = 60 * MINUTE;
const DAY = 24 * HOUR;
const STEPS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500],
  ...[1, 2, 5, 10, 15, 30].map((count) => count * SECOND),
  ...[1, 2, 5, 10, 15, 30].map((count) => count * MINUTE),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 7, 14].map((count) => count * DAY),
];

/** @param {number} rough */
function roundStep(rough) {
  const unit = 10 ** Math.floor(Math.log10(rough));
  return unit * ([1, 2, 5].find((digit) => digit * unit >= rough) ?? 10);
}

/**
 * Round numbers from at most `least` to at least `most`.
 * @param {number} least
 * @param {number} most
 * @returns {Tick[]}
 */
export function numberTicks(least, most, count = 4, shortestStep = 1e-300) {
  const size = Math.max(Math.abs(least), Math.abs(most));
  // The span itself may be too large for a number, or too small for its digits.
  const rough = most / count - least / count || size / 10 || 1;
  const step = Math.min(roundStep(Math.max(rough, size * 1e-14, shortestStep)), 1e308);
  const margin = least === most ? 1 : 0;
  const first = Math.floor(least / step) - margin;
  const last = Math.max(first + 1, Math.ceil(most / step) + margin);
  const power = Math.floor(Math.log10(step) + 1e-9);
  const digits = Math.max(0, -power);
  const label = (/** @type {number} */ at) =>
    size < 1e16 && digits <= 12
      ? at.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })
      : at.toExponential(Math.max(1, Math.floor(Math.log10(size || step)) - power));
  return Array.from({ length: last - first + 1 }, (_, index) => {
    const at = Math.max(-Number.MAX_VALUE, Math.min((first + index) * step, Number.MAX_VALUE)) + 0;
    return { at, lines: [label(at)] };
  });
}

/**
 * Round times between `start` and `end`, each with its date.
 * @param {number} start
 * @param {number} end
 * @param {number} most
 * @returns {Tick[]}
 */
export function timeTicks(start, end, most) {
  const rough = (end - start) / most;
  const step = STEPS.find((step) => step >= rough);
  /** @type {number[]} */
  const times = [];
  if (step) {
    for (let at = Math.ceil(start / step) * step; at <= end; at += step) times.push(at);
  } else {
    const years = rough / (365 * DAY);
    const months = [1, 2, 3, 6, 12].find((count) => count >= 12 * years) ?? 12 * roundStep(years);
    const date = new Date(0);
    date.setUTCFullYear(Math.floor(new Date(start).getUTCFullYear() / Math.ceil(months / 12)) * Math.ceil(months / 12));
    for (; date.getTime() <= end; date.setUTCMonth(date.getUTCMonth() + months)) {
      if (date.getTime() >= start) times.push(date.getTime());
    }
  }
  const clockLength = !step || step >= DAY ? 0 : step >= MINUTE ? 5 : step >= SECOND ? 8 : 12;
  const tick = (/** @type {number} */ at, /** @type {number} */ length) => {
    const [date, clock] = moment(at).split(" ");
    return { at, lines: [clock.slice(0, length), date].filter(Boolean) };
  };
  if (times.length >= 2) return times.map((at) => tick(at, clockLength));
  return [...new Set([start, end])].map((at) => tick(at, end - start < 2 * SECOND ? 12 : 8));
}
