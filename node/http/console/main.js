// The frame around the pages: which one is shown, signing in, and whether what is shown is up to date.

import { Refusal, get, reasonOf } from "./api.js";
import { showCircuits } from "./circuits.js";
import { showEditor } from "./editor.js";
import { showLosses } from "./losses.js";
import { showNetwork } from "./network.js";
import { closeAbandoned } from "./own-circuits.js";
import { showServices } from "./services.js";
import { setToken, shareToken, token } from "./session.js";
import { showTail } from "./tail.js";
import { every } from "./timers.js";
import { moment, quoted } from "./words.js";

/**
 * Repeats a page's work while the page is shown. While that work fails, the page is marked as out of date.
 * @typedef {(milliseconds: number, work: () => Promise<void>) => void} KeepFresh
 */
/** @typedef {(page: HTMLElement, parameters: URLSearchParams, signal: AbortSignal, keepFresh: KeepFresh) => void | Promise<void>} Page */

/** @type {Map<string, Page>} */
const PAGES = new Map(
  Object.entries({
    network: showNetwork,
    losses: showLosses,
    services: showServices,
    circuits: showCircuits,
    tail: showTail,
    editor: showEditor,
  }),
);
const GREETING_MS = 2000;
/** After a failure, a page's work is tried again at least this often. */
const RETRY_MS = 1000;

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const page = byId("page");
const form = byId("sign-in");
const tokenInput = /** @type {HTMLInputElement} */ (byId("token"));
let showing = new AbortController();
/** Why the node's status, or the page's own work, last failed. @type {Map<"node" | "page", string>} */
const failures = new Map();
let lastFresh = Date.now();

function markStaleness() {
  const [reason] = failures.values();
  if (reason === undefined) lastFresh = Date.now();
  const since = `${moment(lastFresh).slice(0, 19)} UTC`;
  byId("away").textContent = reason ? `Out of date since ${since}: ${quoted(reason)}. Trying again.` : "";
  byId("away").hidden = reason === undefined;
  page.classList.toggle("stale", reason !== undefined);
}

/**
 * @param {AbortSignal} signal
 * @returns {KeepFresh}
 */
function keepingFresh(signal) {
  return (milliseconds, work) => {
    let due = 0;
    const workIfDue = async () => {
      if (Date.now() < due && failures.size === 0) return;
      await work();
      due = Date.now() + milliseconds - RETRY_MS / 2;
      failures.delete("page");
      markStaleness();
    };
    every(RETRY_MS, signal, workIfDue, (error) => {
      failures.set("page", reasonOf(error));
      markStaleness();
    });
  };
}

function show() {
  showing.abort();
  if (page.hidden) return;
  showing = new AbortController();
  failures.delete("page");
  const [, wanted = "", query = ""] = /^#([^?]*)\??(.*)/.exec(location.hash) ?? [];
  const name = PAGES.has(wanted) ? wanted : "network";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === `#${name}` ? "page" : null;
  }
  const focused = page.contains(document.activeElement) ? (document.activeElement?.getAttribute("name") ?? "") : null;
  page.replaceChildren();
  PAGES.get(name)?.(page, new URLSearchParams(query), showing.signal, keepingFresh(showing.signal));
  if (focused !== null) (document.getElementsByName(focused)[0] ?? page).focus();
}

/** @param {Refusal} refusal */
function askForToken(refusal) {
  showing.abort();
  page.replaceChildren();
  failures.clear();
  byId("refused").textContent = token() === null ? "" : quoted(refusal.message);
  byId("node").textContent = "";
  byId("sign-out").hidden = true;
  if (form.hidden) {
    form.hidden = false;
    page.hidden = true;
    tokenInput.focus();
  }
}

/** Asks who the node is, which also shows whether it answers, and whether it takes the token. */
async function greet() {
  const presented = token();
  try {
    const { name, role, version } = await get("status", new AbortController().signal, 5000);
    if (presented !== token()) return;
    byId("node").textContent = `${name} · ${role} · ${version}`;
    byId("sign-out").hidden = presented === null;
    document.title = `${name} · Hourglass`;
    tokenInput.value = "";
    form.hidden = true;
    page.hidden = false;
    failures.delete("node");
    if (showing.signal.aborted) show();
    closeAbandoned();
  } catch (error) {
    if (presented !== token()) return;
    if (error instanceof Refusal && [401, 403].includes(error.status)) askForToken(error);
    else failures.set("node", reasonOf(error));
  }
  markStaleness();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(tokenInput.value.trim());
});
byId("sign-out").addEventListener("click", () => setToken(null));
addEventListener("hashchange", show);
addEventListener("pagehide", () => showing.abort());
showing.abort();
shareToken(() => {
  showing.abort();
  page.replaceChildren();
  setTimeout(greet);
});
// A link that is opened in a background tab begins its work at once.
if (document.hidden) greet();
every(GREETING_MS, new AbortController().signal, greet, reportError);
