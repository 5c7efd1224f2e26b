// Calls the server, and keeps `state.models` up to date. The API key stays in its input field, and
// is never stored.

import { byId, setText } from "./dom.js";
import { PlacedError, attempt, clearLastingError, showError } from "./errors.js";
import { parseJson } from "./json.js";
import { followOwnQuestions } from "./questions.js";
import { redraw, state } from "./state.js";

const RETRY_MS = 1000;

// The fields of /health that decide a model's answers.
const DECIDING_FIELDS = [
  "model",
  "identity",
  "weights",
  "arithmetic",
  "contract",
  "attention_mode",
  "temperatures",
  "settings",
];

// The server's errors start with the part of the request that they are about.
const ERROR_PLACES = [
  { start: /^(image \d|this model reads text only|a box question needs)/, place: "images" },
  { start: /^there are (over )?\d+ images/, place: "images" },
  { start: /^the record /, place: "record" },
  { start: /^("questions"|box questions|there are \d+ questions)/, place: "questions" },
  { start: /^(attention_mode|the model ".*" is not served)/, place: "sides" },
];
const QUESTION_ERROR = /^question "((?:[^"\\]|\\.)*)"/;

let retryTimer;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export const needsKey = () => !byId("key-form").hidden;

const enteredKey = () => byId("key").value.trim();

function placeServerError(message) {
  const id = QUESTION_ERROR.exec(message)?.[1].replace(/\\(["\\])/g, "$1");
  if (id !== undefined) return new PlacedError(message, `question ${id}`, "questions");
  const found = ERROR_PLACES.find(({ start }) => start.test(message));
  return found ? new PlacedError(message, found.place) : new Error(message);
}

function keyError(key) {
  if (!needsKey()) {
    byId("key-form").hidden = false;
    byId("key").focus();
  }
  const message = key ? "The server refuses this API key." : "This server needs its API key.";
  return new PlacedError(message, "key");
}

// Returns a response as `{ text, body }`, or throws an error that is worded for the user.
export async function callServer(route, options = {}) {
  const key = enteredKey();
  if (/[^!-~]/.test(key)) {
    throw new PlacedError("An API key is printable ASCII without spaces.", "key");
  }
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;

  let response;
  let text;
  try {
    response = await fetch(route, { headers, cache: "no-store", ...options });
    text = await response.text();
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server does not answer; check that it is running.");
  }
  if (response.status === 401) {
    if (key !== enteredKey()) return callServer(route, options);
    throw keyError(key);
  }

  let body;
  try {
    body = JSON.parse(text);
  } catch {
    throw new Error(`The server answered with status ${response.status}, and without JSON.`);
  }
  if (response.ok || body.warming) return { text, body };
  throw placeServerError(`${body.detail ?? body.error ?? `Status ${response.status}`}`);
}

async function healthOnceReady() {
  for (;;) {
    const { body } = await callServer("health");
    if (!body.warming) return body;
    setText(byId("served"), "The model is warming up…");
    await sleep(RETRY_MS);
  }
}

// Adds a `fingerprint`, which changes whenever the model's answers may.
function withFingerprint(health) {
  const fingerprint = JSON.stringify(DECIDING_FIELDS.map((field) => health[field]));
  const known = state.models.find((model) => model.fingerprint === fingerprint);
  return { ...health, fingerprint, questions: known?.questions, columns: known?.columns };
}

// Fetches the questions that a model was trained on. Unlike /health, this needs the API key.
async function addQuestions(model) {
  const { text, body } = await callServer(`v1/questions?model=${encodeURIComponent(model.model)}`);
  model.questions = parseJson(text).get("questions");
  model.columns = body.columns?.state;
}

// Waits until the server has warmed up, and updates the page to what it serves now.
export async function refreshModels({ checksKey = false } = {}) {
  const health = await healthOnceReady();
  clearLastingError("server");
  setText(byId("served"), [health.model, ...(health.notices ?? [])].join(" · "));
  const models = [health, ...health.adapters].map(withFingerprint);
  try {
    const toFetch = models.filter((model) => checksKey || !model.questions);
    await Promise.all(toFetch.map(addQuestions));
    if (toFetch.length > 0) clearLastingError("key");
  } finally {
    state.models = models;
    followOwnQuestions();
    redraw();
  }
}

// Refreshes the models without the user's asking, and keeps trying while the server is away.
export async function watchServer() {
  try {
    await refreshModels();
  } catch (error) {
    showError(error, "server");
    clearTimeout(retryTimer);
    if (!error.places?.includes("key")) retryTimer = setTimeout(watchServer, RETRY_MS);
  }
}

export function initServer() {
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    attempt("key", async () => {
      await refreshModels({ checksKey: true });
      byId("record").focus();
    });
  };
  // The user may have restarted the server while this tab was out of sight.
  addEventListener("focus", watchServer);
  addEventListener("pageshow", ({ persisted }) => {
    if (persisted) watchServer();
  });
}
