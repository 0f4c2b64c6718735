// The network as a drawing: each core with its edges in rings around it. A provider's place depends only on the names.

import { svg } from "./dom.js";
import { byName, clipped, figure, roundTrip } from "./words.js";

/** @typedef {import("./fleet.js").Provider} Provider */
/** @typedef {{x: number, y: number}} Point */
/** @typedef {{core: Provider | undefined, edges: Provider[]}} Cluster */

/** Up to so many edges of a core are named. Of more, only those in trouble are, as far as there is room. */
const MOST_NAMED = 12;
const ALL_LINES = 3;
const MARGIN = 44;

/** @param {Provider} provider */
export function waitingAt({ waiting, guessed }) {
  return guessed > 0 ? `about ${figure(waiting + guessed)}` : figure(waiting);
}

/**
 * @param {Provider[]} providers
 * @returns {Cluster[]}
 */
function clustersOf(providers) {
  const sorted = providers.toSorted((one, other) => byName(one.name, other.name));
  const cores = sorted.filter((provider) => provider.isCore);
  const homes = new Set(cores.map((core) => core.name));
  const edges = Map.groupBy(
    sorted.filter((it) => !it.isCore),
    ({ home = "" }) => (homes.has(home) ? home : ""),
  );
  const homeless = edges.get("");
  return [
    ...cores.map((core) => ({ core, edges: edges.get(core.name) ?? [] })),
    ...(homeless ? [{ core: undefined, edges: homeless }] : []),
  ];
}

/**
 * Each ring holds edges in proportion to its length.
 * @param {number} count
 * @param {Point} radius
 * @returns {Point[]}
 */
function rings(count, radius) {
  const shares = Array.from({ length: Math.ceil(Math.sqrt(count / 6) - 0.5) || 1 }, (_, ring) => ring + 2);
  const total = shares.reduce((sum, share) => sum + share);
  let [placed, sum] = [0, 0];
  return shares.flatMap((share) => {
    sum += share;
    const length = Math.round((count * sum) / total) - placed;
    placed += length;
    return Array.from({ length }, (_, at) => {
      const [angle, reach] = [(2 * Math.PI * (at + 0.5)) / Math.max(length, 3), share / (shares.length + 1)];
      return { x: Math.sin(angle) * radius.x * reach, y: -Math.cos(angle) * radius.y * reach };
    });
  });
}

/**
 * @param {Provider} provider
 * @param {Point} place
 * @param {number} size
 * @param {number} lines How much of its label is drawn: its name, and then its notes.
 */
function mark(provider, { x, y }, size, lines) {
  const { name, tone, isCore, isSelf, isReachable } = provider;
  const waiting = provider.waiting + provider.guessed;
  const notes = [
    isReachable === false ? "out of reach" : roundTrip(provider.roundTrip),
    waiting > 0 ? `${waitingAt(provider)} waiting` : "",
  ];
  const dot = isCore
    ? svg("rect", { class: `dot ${tone}`, x: -10, y: -10, width: 20, height: 20, rx: 4 })
    : svg("circle", { class: `dot ${tone}`, r: size });
  const top = (isCore ? 10 : size) + 14;
  /** @type {(text: string, row: number, kind?: string) => Element} */
  const line = (text, row, kind) => svg("text", { class: kind, y: top + 13 * row, "text-anchor": "middle" }, text);
  return svg(
    "g",
    { transform: `translate(${Math.round(x)} ${Math.round(y)})` },
    svg("title", {}, [name, ...notes].filter(Boolean).join(", ")),
    waiting > 0 && svg("circle", { class: "halo", r: (size * (1.5 + Math.log10(waiting) / 2)).toFixed(1) }),
    dot,
    lines > 0 &&
      line(clipped(name, 20) + (isSelf ? " (here)" : ""), 0, lines === 1 && tone !== "good" ? tone : undefined),
    ...notes
      .filter((note) => note && lines > 1)
      .map((note, row) => line(note, row + 1, tone === "good" ? "faint" : tone)),
  );
}

/**
 * @param {Point} from
 * @param {Point} to
 * @param {string} kind
 */
function wire(from, to, kind) {
  return svg("path", {
    class: `wire ${kind}`,
    d: `M${Math.round(from.x)} ${Math.round(from.y)}L${Math.round(to.x)} ${Math.round(to.y)}`,
  });
}

/**
 * @param {Provider[]} providers
 * @param {number} width
 */
export function drawMap(providers, width) {
  const clusters = clustersOf(providers);
  const columns = Math.max(1, Math.min(clusters.length, Math.floor(width / 290)));
  const largest = Math.max(0, ...clusters.map(({ edges }) => edges.length));
  const cell = {
    x: width / columns,
    y: largest === 0 ? 110 : Math.min(270 + 12 * Math.sqrt(Math.max(0, largest - 6)), 520),
  };
  const radius = { x: Math.min(cell.x / 2 - MARGIN, cell.y * 0.9), y: cell.y / 2 - MARGIN };
  const centres = clusters.map((_, at) => ({
    x: cell.x * ((at % columns) + 0.5),
    y: cell.y * (Math.floor(at / columns) + 0.5) - 14,
  }));
  const [wires, marks] = /** @type {Element[][]} */ ([[], []]);
  const isCutOff =
    providers.some((it) => it.isSelf && !it.isCore) && providers.every((it) => it.isSelf || !it.isReachable);
  clusters.forEach(({ core, edges }, at) => {
    const centre = centres[at];
    // Every core links to every other, which a line to its neighbour stands for.
    const neighbour = at % columns > 0 ? at - 1 : at - columns;
    const other = clusters[neighbour]?.core;
    if (core && other)
      wires.push(wire(centres[neighbour], centre, `trunk ${[core.tone, other.tone].includes("bad") ? "bad" : ""}`));
    const labels = [{ ...centre, width: 110 }];
    /** @type {(edge: Provider, place: Point) => boolean} */
    const findsRoom = ({ name }, { x, y }) => {
      const width = 7 * Math.min(name.length, 20);
      const isClear = labels.every((it) => Math.abs(it.y - y) > 18 || Math.abs(it.x - x) > (it.width + width) / 2);
      return isClear && labels.push({ x, y, width }) > 0;
    };
    const size = Math.max(3, Math.min(7, Math.sqrt((radius.x * radius.y) / edges.length) / 2.6));
    rings(edges.length, radius).forEach((offset, index) => {
      const [edge, place] = [edges[index], { x: centre.x + offset.x, y: centre.y + offset.y }];
      const isNotable = edge.isSelf || edge.tone === "bad" || edge.tone === "warn";
      const lines = edges.length <= MOST_NAMED ? ALL_LINES : Number(isNotable && findsRoom(edge, place));
      if (core && (edges.length <= 100 || edge.tone !== "good"))
        wires.push(wire(centre, place, edge.isSelf && isCutOff ? "bad" : edge.tone));
      marks[lines > 0 ? "push" : "unshift"](mark(edge, place, size, lines));
    });
    marks.push(
      core
        ? mark(core, centre, 10, ALL_LINES)
        : svg("text", { class: "faint", ...centre, "text-anchor": "middle" }, "home unknown"),
    );
  });
  const viewBox = `0 0 ${width} ${Math.round(cell.y * Math.ceil(clusters.length / columns))}`;
  return svg(
    "svg",
    { class: "drawing", viewBox, role: "img", "aria-label": "The network. The table below has the same." },
    svg("g", {}, ...wires),
    svg("g", {}, ...marks),
  );
}
