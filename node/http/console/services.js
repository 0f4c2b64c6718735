// Finding services by topic and predicate.

import { every, get, reasonOf } from "./api.js";
import { addressForm, html, link, refresh, table, toned } from "./dom.js";
import { byName, counted } from "./words.js";

/** @typedef {{endpoint: string, role: string, topics: string[], predicates: object, reachable: boolean, ended: boolean}} Listing */

/** A lookup goes to the registry, and may list a great many. */
const REFRESH_MS = 10_000;

/** @type {import("./dom.js").Column<Listing>[]} */
const COLUMNS = [
  ["Service", ({ endpoint, role }) => (role === "operator" ? endpoint : link("tail", { endpoint }, endpoint))],
  [
    "State",
    ({ ended, reachable }) =>
      ended ? toned("faint", "ended") : reachable ? toned("good", "in reach") : toned("bad", "out of reach"),
  ],
  ["Role", ({ role }) => role],
  ["Topics", ({ topics }) => html("span", {}, ...topics.flatMap((topic) => [link("tail", { topic }, topic), " "]))],
  [
    "Predicates",
    ({ predicates }) =>
      Object.entries(predicates)
        .map(([key, value]) => `${key} = ${JSON.stringify(value)}`)
        .join(", "),
    "prose",
  ],
];

/** @type {import("./main.js").Page} */
export function showServices(page, parameters, signal) {
  const [trouble, list] = [html("p", { class: "notice bad", role: "alert" }), html("div")];
  const form = addressForm(
    "services",
    parameters,
    [
      ["topic", "Topic", "ward/#"],
      ["where", "Predicates", "crew >= 2 AND town = 'Boston'"],
    ],
    "Search",
  );
  page.append(html("section", { class: "card" }, html("h1", {}, "Services"), form, trouble, list));
  const query = new URLSearchParams({ topic: parameters.get("topic") ?? "", where: parameters.get("where") ?? "" });
  const look = async () => {
    /** @type {Listing[]} */
    const listings = await get(`services?${query}`, signal);
    listings.sort((one, other) => byName(one.endpoint, other.endpoint));
    refresh(trouble);
    refresh(
      list,
      listings.length > 0 && html("p", { class: "faint" }, counted(listings.length, "service")),
      table("Services", COLUMNS, listings, "No service matches."),
    );
  };
  every(REFRESH_MS, signal, look, (error) => refresh(trouble, reasonOf(error)));
}
