// The network as a drawing: the cores in a ring, each linked to every other, and each core's edges outside it.

import { svg } from "./dom.js";
import { toneOf, troubleFirst } from "./providers.js";
import { byName, clipped } from "./words.js";

/** @typedef {import("./providers.js").Provider} Provider */
/** @typedef {{x: number, y: number}} Point */

/** With more edges than this, only those in trouble get a name and a line. */
const MOST_NAMED = 40;
const MARGIN = { x: 48, y: 28 };
const CHARACTER_WIDTH = 7;

/**
 * Spreads edges over arcs, each with a share in proportion to its length.
 * @param {number} count
 * @param {number} arcs
 * @param {number} inner The radius inside which there are none, where the outermost arc has 1.
 * @returns {[share: number, radius: number][]} How far along its arc each edge is, and the arc's radius.
 */
function onArcs(count, arcs, inner) {
  const radii = Array.from({ length: arcs }, (_, arc) => inner + ((1 - inner) * (arc + 1)) / arcs);
  const total = radii.reduce((sum, radius) => sum + radius);
  let placed = 0;
  let covered = 0;
  return radii.flatMap((radius) => {
    covered += radius;
    const length = Math.round((count * covered) / total) - placed;
    placed += length;
    return Array.from({ length }, (_, at) => /** @type {[number, number]} */ ([(at + 0.5) / length, radius]));
  });
}

/**
 * Each core has a sector, whose size follows its number of edges.
 * @param {Provider[]} providers
 * @param {Point} size
 */
function layOut(providers, size) {
  const sorted = providers.toSorted((one, other) => byName(one.name, other.name));
  const cores = sorted.filter(({ role }) => role === "core");
  const edges = sorted.filter(({ role }) => role === "edge");
  const byHome = Map.groupBy(edges, ({ home }) => cores.find(({ name }) => name === home));
  const sectors = [...cores, ...(byHome.has(undefined) ? [undefined] : [])];
  const coreRadius = sectors.length === 1 ? 0 : edges.length > 0 ? (edges.length > MOST_NAMED ? 0.3 : 0.5) : 0.9;
  const arcs = Math.max(1, Math.round(Math.sqrt(edges.length / 10)));
  const weightOf = (/** @type {Provider | undefined} */ core) =>
    (byHome.get(core)?.length ?? 0) + 1 + edges.length / sectors.length / 2;
  const turn = (2 * Math.PI) / sectors.reduce((sum, core) => sum + weightOf(core), 0);
  /** @type {(angle: number, radius: number) => Point} */
  const at = (angle, radius) => ({
    x: Math.round(size.x / 2 - Math.cos(angle) * radius * Math.min(size.x / 2 - MARGIN.x, 1.4 * size.y + 60)),
    y: Math.round(size.y / 2 - 6 - Math.sin(angle) * radius * (size.y / 2 - MARGIN.y)),
  });
  /** @type {Map<Provider, Point>} */
  const places = new Map();
  let start = (-turn * weightOf(sectors[0])) / 2;
  for (const core of sectors) {
    const width = turn * weightOf(core);
    const used = sectors.length === 1 ? 1 : 0.9;
    const own = byHome.get(core) ?? [];
    if (core) places.set(core, at(start + width / 2, coreRadius));
    onArcs(own.length, arcs, coreRadius + 0.15).forEach(([share, radius], index) => {
      places.set(own[index], at(start + width * (0.5 + used * (share - 0.5)), radius));
    });
    start += width;
  }
  return places;
}

/**
 * Only a core that is in reach can say whether it is linked to another.
 * @param {Provider} one
 * @param {Provider} other
 */
function toneBetweenCores(one, other) {
  const [witness, peer] = one.reachable && one.summary ? [one, other] : [other, one];
  if (!witness.reachable || !witness.summary) return "unknown";
  return witness.summary.unlinked_cores.includes(peer.name) ? "bad" : "good";
}

/**
 * @param {Provider} provider
 * @param {Point} place
 * @param {number} radius
 * @param {string} label
 */
function mark(provider, { x, y }, radius, label) {
  const tone = toneOf(provider);
  const kind = `dot ${tone}${provider.reachable ? "" : " hollow"}`;
  const isCore = provider.role === "core";
  return svg(
    "g",
    { transform: `translate(${x} ${y})` },
    svg("title", {}, provider.name),
    isCore
      ? svg("rect", { class: kind, x: -9, y: -9, width: 18, height: 18, rx: 4 })
      : svg("circle", { class: kind, r: tone === "good" ? radius : Math.max(radius, 5) }),
    label && svg("text", { y: isCore ? 24 : radius + 15, "text-anchor": "middle" }, label),
  );
}

/**
 * @param {Provider[]} providers This node comes first.
 * @param {number} width
 */
export function drawMap(providers, width) {
  const self = providers[0];
  const wanted = providers.length <= 2 ? 90 : 220 + 16 * Math.sqrt(providers.length);
  const height = Math.round(Math.min(wanted, 520, width * 1.1));
  const places = layOut(providers, { x: width, y: height });
  const placeOf = (/** @type {Provider} */ provider) => places.get(provider) ?? { x: 0, y: 0 };
  const cores = providers.filter(({ role }) => role === "core");
  const edges = troubleFirst(providers.filter(({ role }) => role === "edge"));
  const isNotable = (/** @type {Provider} */ it) =>
    it.role === "core" || edges.length <= MOST_NAMED || toneOf(it) !== "good";

  /** @type {(one: Provider, other: Provider, kind: string) => Element} */
  const wire = (one, other, kind) => {
    const [from, to] = [one, other].map(placeOf);
    return svg("path", { class: `wire ${kind}`, d: `M${from.x} ${from.y}L${to.x} ${to.y}` });
  };
  const trunks = cores.flatMap((core, at) =>
    cores.slice(at + 1).map((other) => wire(core, other, `trunk ${toneBetweenCores(core, other)}`)),
  );
  const spokes = edges.filter(isNotable).flatMap((edge) => {
    const home = cores.find(({ name }) => name === edge.home);
    const isLinked = edge === self ? home?.reachable : edge.reachable;
    return home ? wire(home, edge, isLinked ? "good" : isLinked === null ? "unknown" : "bad") : [];
  });

  /** @type {(Point & {width: number})[]} */
  const labels = [];
  const labelOf = (/** @type {Provider} */ provider) => {
    const text = clipped(provider.name, 20);
    const label = { ...placeOf(provider), width: CHARACTER_WIDTH * text.length };
    const isClear = (/** @type {typeof label} */ it) =>
      Math.abs(it.y - label.y) > 18 || Math.abs(it.x - label.x) > (it.width + label.width) / 2;
    if (!isNotable(provider) || !labels.every(isClear)) return "";
    labels.push(label);
    return text;
  };
  const radius = Math.max(2.5, Math.min(7, Math.sqrt((Math.min(width, 2 * height) * height) / edges.length) / 7));
  const marks = [...cores, ...edges].map((provider) => mark(provider, placeOf(provider), radius, labelOf(provider)));
  const label = "The links. The table of providers has the same.";
  return svg(
    "svg",
    { class: "drawing", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
    svg("g", {}, ...spokes, ...trunks),
    svg("g", {}, ...marks.reverse()),
  );
}
