// A live tail of a topic or of one service.

import { Refusal, reasonOf } from "./api.js";
import { addressForm, html, refresh } from "./dom.js";
import { follow, openPatiently } from "./follow.js";
import { openTail, sameStart } from "./own-circuits.js";
import { ResultView } from "./result-view.js";
import { quoted } from "./words.js";

/** A tail that is opened again begins this long before it stopped, for the readings that were on their way. */
const OVERLAP_SECONDS = 30;
/** @type {[name: string, label: string, example: string][]} */
const FIELDS = [
  ["topic", "Topic", "vitals"],
  ["endpoint", "Or one service", "amb-7/oximeter"],
  ["where", "Only where", "spo2 < 90"],
  ["from", "From", "now, start or 5m"],
];

/** Leaves out the readings, and the gaps of history, that an earlier circuit of this tail has given. */
class TailView extends ResultView {
  /** By producer and epoch. @type {Map<string, number>} */
  #lastSeq = new Map();
  /** The same, as the present circuit was opened. @type {Map<string, number>} */
  #shownBefore = new Map();

  /** @param {boolean} isAgain */
  onOpened(isAgain) {
    this.#shownBefore = new Map(this.#lastSeq);
    super.onOpened(isAgain);
  }

  /** @param {import("./result.js").Line[]} lines */
  onLines(lines) {
    const isNew = (/** @type {import("./result.js").Line} */ { notice, history, producer, epoch, seq = 0 }) => {
      if (notice && !history) return true;
      const key = `${producer} ${history ? "history" : epoch}`;
      if (seq <= (this.#shownBefore.get(key) ?? -1)) return false;
      this.#lastSeq.set(key, seq);
      return true;
    };
    super.onLines(lines.filter(isNew));
  }
}

/** @type {import("./main.js").Page} */
export async function showTail(page, parameters, signal) {
  const trouble = html("p", { class: "notice bad", role: "alert" });
  const form = addressForm("tail", parameters, FIELDS, "Watch");
  page.append(html("section", { class: "card" }, html("h1", {}, "Tail"), form, trouble));
  const [topicInput, endpointInput] = form.querySelectorAll("input");
  topicInput.addEventListener("input", () => (endpointInput.value = ""));
  endpointInput.addEventListener("input", () => (topicInput.value = ""));

  const [topic, endpoint, where, from = "now"] = FIELDS.map(([name]) => parameters.get(name) || undefined);
  if (topic && endpoint) return refresh(trouble, "Give a topic or one service, and not both.");
  const source = topic ? { topic } : endpoint ? { endpoint } : undefined;
  if (!source) return;
  /** @type {import("./follow.js").Open} */
  const open = (elapsed, behind) => {
    const resumes = behind && behind + OVERLAP_SECONDS < elapsed;
    return openTail(source, where, resumes ? sameStart("now", behind + OVERLAP_SECONDS) : sameStart(from, elapsed));
  };
  try {
    const { id } = await openPatiently(open, signal, (reason) => refresh(trouble, `Trying again: ${reason}.`));
    if (!id) return;
    const view = new TailView(true);
    refresh(trouble);
    page.append(view.element);
    follow(id, open, view, signal);
  } catch (error) {
    // The positions of the errors are in HCDL that the user never saw.
    refresh(trouble, quoted((error instanceof Refusal && error.faults[0]?.message) || reasonOf(error)));
  }
}
