// The frame around the pages: which one is shown, signing in, and whether the node answers.

import { Refusal, every, get, isSignedIn, reasonOf, signIn } from "./api.js";
import { showCircuits } from "./circuits.js";
import { showEditor } from "./editor.js";
import { showNetwork } from "./network.js";
import { showServices } from "./services.js";
import { showTail } from "./tail.js";

/** @typedef {(page: HTMLElement, parameters: URLSearchParams, signal: AbortSignal) => void} Page */

/** @type {Map<string, Page>} */
const PAGES = new Map(
  Object.entries({
    network: showNetwork,
    services: showServices,
    circuits: showCircuits,
    tail: showTail,
    editor: showEditor,
  }),
);

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [page, away, form] = [byId("page"), byId("away"), byId("sign-in")];
let showing = new AbortController();

function show() {
  showing.abort();
  showing = new AbortController();
  const [, wanted = "", query = ""] = /^#([^?]*)\??(.*)/.exec(location.hash) ?? [];
  const name = PAGES.has(wanted) ? wanted : "network";
  document
    .querySelectorAll("nav a")
    .forEach((tab) => (tab.ariaCurrent = tab.getAttribute("href") === `#${name}` ? "page" : null));
  const focused = page.contains(document.activeElement) ? (document.activeElement?.getAttribute("name") ?? "") : null;
  page.replaceChildren();
  PAGES.get(name)?.(page, new URLSearchParams(query), showing.signal);
  if (focused !== null) (document.getElementsByName(focused)[0] ?? page).focus();
}

/** @param {unknown} error */
function onFailure(error) {
  if (error instanceof Refusal && [401, 403].includes(error.status)) {
    showing.abort();
    byId("refused").textContent = isSignedIn() ? error.message : "";
    if (form.hidden) {
      [form.hidden, page.hidden] = [false, true];
      byId("token").focus();
    }
  } else {
    away.textContent = `What is shown is out of date: ${reasonOf(error)}. Trying again.`;
    away.hidden = false;
  }
}

async function greet() {
  const { name, role, version } = await get("status", new AbortController().signal, 4000);
  byId("node").textContent = `${name} · ${role} · ${version}`;
  document.title = `${name} · Hourglass`;
  [away.hidden, form.hidden, page.hidden] = [true, true, false];
  if (showing.signal.aborted) show();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(/** @type {HTMLInputElement} */ (byId("token")).value.trim());
  greet().catch(onFailure);
});
addEventListener("hashchange", show);
addEventListener("pagehide", () => showing.abort());
showing.abort();
every(2000, new AbortController().signal, greet, onFailure);
