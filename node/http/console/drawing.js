// Draws lines between axes, and shows the values under the pointer.

import { numberTicks, timeTicks } from "./axes.js";
import { html, refresh, svg, toned } from "./dom.js";
import { thinned } from "./traces.js";
import { clipped, moment } from "./words.js";

/** @typedef {import("./traces.js").Point} Point */
/** @typedef {{name: string, style: string, points: Point[]}} Trace */

const HEIGHT = 260;
const TOP = 10;
const BOTTOM = 38;
const RIGHT = 12;
const CHARACTER_WIDTH = 7;
const TIME_LABEL_WIDTH = 95;
/** A line of up to so many points has a dot for each. */
const FEW = 40;
/** With many lines, each is thinned further, so that all of them have about this many stretches. */
const MOST_STRETCHES = 20_000;
const HOVER_PIXELS = 12;
const MOST_HOVERED = 8;

/**
 * @param {Trace[]} traces
 * @param {"x" | "y"} axis
 */
function extent(traces, axis) {
  let least = Infinity;
  let most = -Infinity;
  for (const { points } of traces) {
    for (const point of points) {
      least = Math.min(least, point[axis]);
      most = Math.max(most, point[axis]);
    }
  }
  return [least, most];
}

export class Drawing {
  #picture = html("div");
  #tip = html("div", { class: "tip", role: "tooltip", hidden: "" });
  #marker = html("div", { class: "marker", hidden: "" });
  element = html("div", { class: "plot" }, this.#picture, this.#marker, this.#tip);
  /** As they are drawn. @type {Trace[]} */
  #traces = [];
  /** @type {(point: Point) => [number, number]} */
  #place = () => [0, 0];
  /** @type {(point: Point) => string} */
  #valueOf = () => "";
  /** @type {[number, number] | undefined} */
  #pointer;

  constructor() {
    const follow = (/** @type {PointerEvent} */ { clientX, clientY }) => {
      const { left, top } = this.element.getBoundingClientRect();
      this.#pointer = [clientX - left, clientY - top];
      this.#hover();
    };
    this.element.addEventListener("pointermove", follow);
    this.element.addEventListener("pointerdown", follow);
    this.element.addEventListener("pointerleave", ({ pointerType }) => {
      // A finger leaves as soon as it is lifted.
      if (pointerType !== "touch") this.#pointer = undefined;
      this.#hover();
    });
  }

  /**
   * @param {Trace[]} traces At least one, none of them empty.
   * @param {{label: string, isByTime: boolean, valueOf: (point: Point) => string}} options
   */
  draw(traces, { label, isByTime, valueOf }) {
    const width = this.element.clientWidth;
    const [start, end] = extent(traces, "x");
    const [least, most] = extent(traces, "y");
    const levels = numberTicks(least, most);
    const low = levels[0].at;
    const high = levels[levels.length - 1].at;
    const left = 10 + CHARACTER_WIDTH * Math.max(...levels.map(({ lines }) => lines[0].length));
    const inner = width - left - RIGHT;
    const x = (/** @type {number} */ at) => left + inner * (end > start ? (at - start) / (end - start) : 0.5);
    const y = (/** @type {number} */ at) =>
      TOP + (HEIGHT - TOP - BOTTOM) * ((high / 2 - at / 2) / (high / 2 - low / 2));
    const room = Math.max(2, Math.floor(inner / TIME_LABEL_WIDTH));
    const ticks = isByTime ? timeTicks(start, end, room) : numberTicks(start, end, room, 1);
    const stretch = (end - start) / Math.min(inner, MOST_STRETCHES / traces.length);
    this.#traces = traces.map((trace) => ({ ...trace, points: thinned(trace.points, stretch) }));
    this.#place = (point) => [x(point.x), y(point.y)];
    this.#valueOf = valueOf;

    const tickLabel = (/** @type {import("./axes.js").Tick} */ { at, lines }) => {
      const half = (CHARACTER_WIDTH * Math.max(...lines.map((line) => line.length))) / 2;
      const centre = Math.max(half, Math.min(x(at), width - half)).toFixed(1);
      const rows = lines.map((line, row) => svg("tspan", { x: centre, y: HEIGHT - BOTTOM + 18 + 13 * row }, line));
      return [
        svg("path", { class: "grid", d: `M${x(at).toFixed(1)} ${TOP}V${HEIGHT - BOTTOM + 4}` }),
        svg("text", { class: "faint x", "text-anchor": "middle" }, ...rows),
      ];
    };
    const levelLabel = (/** @type {import("./axes.js").Tick} */ { at, lines }) => [
      svg("path", { class: "grid", d: `M${left} ${y(at).toFixed(1)}H${width - RIGHT}` }),
      svg("text", { class: "faint y", x: left - 6, y: y(at).toFixed(1), dy: 4, "text-anchor": "end" }, lines[0]),
    ];
    const attributes = { class: "drawing", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img" };
    const picture = svg(
      "svg",
      { ...attributes, "aria-label": `${label}, from ${least} to ${most}` },
      svg("g", {}, ...levels.flatMap(levelLabel)),
      svg("g", {}, ...ticks.filter(({ at }) => at >= start && at <= end).flatMap(tickLabel)),
      svg("g", {}, ...this.#traces.flatMap((trace) => this.#paths(trace))),
    );
    refresh(this.#picture, picture);
    this.#hover();
  }

  /** @param {Trace} trace */
  #paths({ name, style, points }) {
    const place = (/** @type {Point} */ point) =>
      this.#place(point)
        .map((pixels) => pixels.toFixed(1))
        .join(" ");
    const begins = (/** @type {number} */ at) => at === 0 || at === points.length || points[at].isAfterBreak;
    const line = points.map((point, at) => (begins(at) ? "M" : "L") + place(point)).join("");
    const dotted = points.filter((_, at) => points.length <= FEW || (begins(at) && begins(at + 1)));
    return [
      svg("path", { class: `trace ${style}`, d: `${line}h0`, "data-name": name }),
      svg("path", { class: `dots ${style}`, d: dotted.map((point) => `M${place(point)}h0`).join("") }),
    ];
  }

  #hover() {
    const [pointerX, pointerY] = this.#pointer ?? [-Infinity, 0];
    const nearest = this.#traces.flatMap((trace) => {
      /** @type {{trace: Trace, point: Point, distance: number} | undefined} */
      let best;
      const reach = trace.points.length <= FEW ? 4 * HOVER_PIXELS : HOVER_PIXELS;
      for (const point of trace.points) {
        const [x, y] = this.#place(point);
        // Height counts for little, but enough to pick a peak out from its neighbours.
        const distance = Math.hypot(x - pointerX, (y - pointerY) / 10);
        if (Math.abs(x - pointerX) <= reach && distance < (best?.distance ?? Infinity))
          best = { trace, point, distance };
      }
      return best ?? [];
    });
    nearest.sort((one, other) => one.distance - other.distance);
    this.#tip.hidden = this.#marker.hidden = nearest.length === 0;
    if (nearest.length === 0) return;
    const when = (/** @type {Point} */ { row }) =>
      row.window ? `${moment(row.window.start)} to ${moment(row.window.end)}` : moment(row.time ?? "");
    const lines = nearest.slice(0, MOST_HOVERED).map(({ trace, point }, at, all) => {
      const hasOwnTime = at === 0 || when(point) !== when(all[at - 1].point);
      const value = html("strong", {}, this.#valueOf(point));
      const time = hasOwnTime && html("div", { class: "faint" }, when(point));
      return html("div", {}, time, toned(trace.style, `● ${clipped(trace.name, 50)} `), value);
    });
    refresh(this.#tip, ...lines);
    const [x, y] = this.#place(nearest[0].point);
    const room = this.element.clientWidth - this.#tip.offsetWidth;
    const left = x + 14 <= room ? x + 14 : Math.max(0, x - 14 - this.#tip.offsetWidth);
    this.#tip.style.left = `${left}px`;
    Object.assign(this.#marker.style, { left: `${x}px`, top: `${y}px` });
  }
}
