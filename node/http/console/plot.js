// One numeric field against time, with a line for each producer, or each group of a query.

import { html, svg, toned } from "./dom.js";
import { byName, clipped } from "./words.js";

/** @typedef {{series: string, time: number, value: number}} Sample */

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [220, 62, 10, 10, 24];
const MOST_SERIES = 6;

/**
 * Round numbers that span the values.
 * @param {number} least
 * @param {number} most
 */
function ticks(least, most) {
  // The span itself may be too large for a number.
  const rough = most / 4 - least / 4 || Math.abs(most) / 4 || 0.25;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((digit) => digit * unit >= rough) ?? 10);
  const first = Math.floor(least / step);
  const count = Math.min(8, Math.max(1, Math.ceil(most / step) - first));
  const level = (/** @type {number} */ at) => Number(((first + at) * step).toPrecision(12));
  return Array.from({ length: count + 1 }, (_, at) =>
    Math.max(-Number.MAX_VALUE, Math.min(level(at), Number.MAX_VALUE)),
  );
}

/** A series of up to so many samples has a dot for each. */
const FEW = 40;

/**
 * @param {string} field
 * @param {Sample[]} samples
 * @param {number} width
 */
export function drawPlot(field, samples, width) {
  const all = [...Map.groupBy(samples, ({ series }) => series)].sort(([one], [other]) => byName(one, other));
  const shown = all.slice(0, MOST_SERIES);
  const [values, times] = [
    shown.flatMap(([, own]) => own.map((it) => it.value)),
    shown.flatMap(([, own]) => own.map((it) => it.time)),
  ];
  const [levels, start, end] = [
    ticks(Math.min(...values), Math.max(...values)),
    Math.min(...times),
    Math.max(...times),
  ];
  const [low, high] = [levels[0], levels[levels.length - 1]];
  const x = (/** @type {number} */ time) =>
    (LEFT + (width - LEFT - RIGHT) * (end > start ? (time - start) / (end - start) : 0.5)).toFixed(1);
  const y = (/** @type {number} */ value) =>
    (TOP + (HEIGHT - TOP - BOTTOM) * (1 - (value / 2 - low / 2) / (high / 2 - low / 2 || 1))).toFixed(1);
  const clock = (/** @type {number} */ time) =>
    `${new Date(time)
      .toISOString()
      .slice(end - start > 86_400_000 ? 0 : 11, 19)
      .replace("T", " ")} UTC`;
  const label = (/** @type {number} */ level) => (String(level).length > 8 ? level.toPrecision(3) : String(level));
  const trace = (/** @type {Sample[]} */ own) =>
    `M${own.map(({ time, value }) => `${x(time)} ${y(value)}`).join("L")}h0`;
  const dots = (/** @type {Sample[]} */ own) => own.map((sample) => trace([sample])).join("");
  return [
    svg(
      "svg",
      {
        class: "drawing plot",
        viewBox: `0 0 ${width} ${HEIGHT}`,
        role: "img",
        "aria-label": `${field} over time, between ${low} and ${high}`,
      },
      ...levels.flatMap((level) => [
        svg("path", { class: "grid", d: `M${LEFT} ${y(level)}H${width - RIGHT}` }),
        svg("text", { class: "faint", x: LEFT - 6, y: y(level), dy: 4, "text-anchor": "end" }, label(level)),
      ]),
      svg("text", { class: "faint", x: LEFT, y: HEIGHT - 6 }, clock(start)),
      svg("text", { class: "faint", x: width - RIGHT, y: HEIGHT - 6, "text-anchor": "end" }, clock(end)),
      ...shown.map(([, own], at) => svg("path", { class: `trace series-${at}`, d: trace(own) })),
      ...shown.map(
        ([, own], at) => own.length <= FEW && svg("path", { class: `trace dots series-${at}`, d: dots(own) }),
      ),
    ),
    html(
      "p",
      { class: "key" },
      ...shown.map(([series], at) => toned(`series-${at}`, `━ ${clipped(series, 60)}`)),
      all.length > MOST_SERIES && toned("faint", `${all.length - MOST_SERIES} more are not drawn`),
    ),
  ];
}
