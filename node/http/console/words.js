// Figures and times as people read them.

/** @param {number} number */
export function figure(number) {
  return number.toLocaleString("en", { maximumFractionDigits: Math.abs(number) < 10 ? 1 : 0 });
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function counted(number, noun) {
  return `${figure(number)} ${noun}${number === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
}

/**
 * A date and time in UTC.
 * @param {string | number} time In RFC 3339, or in milliseconds.
 */
export function moment(time) {
  return (typeof time === "number" ? new Date(time).toISOString() : time.replace(".000Z", ""))
    .replace("T", " ")
    .replace("Z", "");
}

/**
 * The node puts names between backticks.
 * @param {string} message
 */
export function quoted(message) {
  return message.replace(/`([^`]*)`/g, "“$1”");
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${figure(seconds / 3600)} h` : `${figure(seconds / 86_400)} days`;
}

/** @param {number | null | undefined} milliseconds */
export function roundTrip(milliseconds) {
  return typeof milliseconds === "number" ? `${figure(milliseconds)} ms` : "";
}

/** @param {string[]} names */
export function some(names, most = 3) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${figure(names.length - most)} more` : "");
}

/**
 * @param {string} text
 * @param {number} most
 */
export function clipped(text, most) {
  return text.length > most ? `${text.slice(0, most - 1)}…` : text;
}

/** With `amb-2` before `amb-10`. */
export const byName = new Intl.Collator("en", { numeric: true }).compare;

/** Turns counters into rates a second, over the last few readings of each. */
export class Rates {
  /** @type {Map<string, [seconds: number, count: number][]>} */
  #seen = new Map();

  /**
   * @param {string} key
   * @param {number} count
   */
  of(key, count, seconds = performance.now() / 1000) {
    const seen = (this.#seen.get(key) ?? []).filter(([at, earlier]) => earlier <= count && at < seconds).slice(-5);
    this.#seen.set(key, [...seen, [seconds, count]]);
    return seen[0] && (count - seen[0][1]) / (seconds - seen[0][0]);
  }
}
