// Sends the draft to the server, and knows whether the answers on display are still those of the
// draft. Every number on the page comes from the server's response to the request that can be
// copied. The page computes none, so the two cannot disagree.

import { questionsOf } from "./cards.js";
import { byId, setText } from "./dom.js";
import { attempt, clearLastingError } from "./errors.js";
import { currentImages } from "./images.js";
import { writeJson } from "./json.js";
import { questionsText } from "./questions.js";
import { currentRecord } from "./record.js";
import { callServer, refreshModels, sleep } from "./server.js";
import { MODE_NAMES, currentSides } from "./sides.js";
import { haveSameItems, onRedraw, redraw, state } from "./state.js";

// Aborts the request in flight when the user sends another.
let latestController;

// Converts the sliders' values to the `kwargs` of a request. Returns undefined if there are none.
function currentKwargs() {
  const { floor, ...temperatures } = state.draft.overrides;
  const hasTemperatures = Object.keys(temperatures).length > 0;
  if (!hasTemperatures && floor === undefined) return undefined;
  return { temperature: hasTemperatures ? temperatures : undefined, noul_floor: floor };
}

// Lists everything that the answers depend on, as strings.
function currentInputs() {
  const { draft } = state;
  return [
    draft.record,
    questionsText(draft),
    JSON.stringify(currentKwargs()),
    ...currentSides().flatMap(({ served, mode }) => [served.fingerprint, mode]),
    ...draft.images,
  ];
}

// Whether there are answers, but to another request or from another model than the present ones.
export function areAnswersOld() {
  return state.result !== undefined && !haveSameItems(state.result.inputs, currentInputs());
}

// Returns one side's `body` and `response`, with the side's own fields.
async function askSide(request, { letter, served, mode }, signal) {
  const body = {
    ...request,
    model: state.models.length > 1 ? served.model : undefined,
    attention_mode: mode || undefined,
    kwargs: currentKwargs(),
  };
  const options = { method: "POST", body: writeJson({ ...body, debug: true }), signal };
  const { body: response } = await callServer("v1/systemone", options);
  const name = `${letter}: ${response.model}, ${MODE_NAMES[response.attention_mode]}`;
  return { letter, name, served, body, response };
}

// Asks the draft's request after `delayMs`, unless a later call comes first.
export async function ask(delayMs = 0) {
  latestController?.abort();
  const controller = new AbortController();
  const { signal } = controller;
  latestController = controller;
  state.isAsking = true;
  redraw();
  try {
    await sleep(delayMs);
    signal.throwIfAborted();
    // The server may have another model or calibration by now.
    await refreshModels();

    const inputs = currentInputs();
    const request = {
      state: currentRecord(),
      images: currentImages(),
      questions: questionsOf(state.draft),
    };
    const sides = await Promise.all(currentSides().map((side) => askSide(request, side, signal)));
    signal.throwIfAborted();
    clearLastingError("key");
    state.result = { inputs, request, sides };
  } catch (error) {
    // The failure of a request that a later one has replaced is of no interest.
    signal.throwIfAborted();
    throw error;
  } finally {
    if (latestController === controller) {
      state.isAsking = false;
      redraw();
    }
  }
}

function scrollToAnswers() {
  const top = (id) => byId(id).getBoundingClientRect().top;
  const heading = byId("answers-heading");
  // On a narrow screen the answers are below the form, so the focus moves to them as well.
  const isBelowForm = top("result") > top("request");
  if (isBelowForm) heading.focus({ preventScroll: true });
  heading.scrollIntoView({ block: isBelowForm ? "start" : "nearest" });
}

function askAndShow(place) {
  return attempt(place, async () => {
    await ask();
    scrollToAnswers();
  });
}

function usageText({ response: { usage, effort_used } }) {
  const text = `${usage.processed_input_tokens} tokens in ${Math.round(usage.latency_ms)} ms`;
  return effort_used.state_selection ? `${text}, record shortened` : text;
}

function showStatus() {
  const { result, isAsking } = state;
  const status = result?.sides.map(usageText).join(" / ") ?? "Ask, and they appear here.";
  setText(byId("status"), isAsking ? "Reading…" : status);
  setText(byId("ask"), isAsking ? "Reading…" : "Ask");
  byId("answered").hidden = !result;
  byId("old").hidden = isAsking || !areAnswersOld();
}

export function initAsking() {
  onRedraw(showStatus);
  byId("request").onsubmit = (event) => {
    event.preventDefault();
    askAndShow("ask");
  };
  byId("ask-again").onclick = () => askAndShow("ask again");
  addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      askAndShow("ask");
    }
  });
}
