// The playground's entry point, which calls the server and connects the parts of the page.
// The page can compare two "sides", A and B. Each side is a model and an attention mode.

import { showAnswers } from "./answers.js";
import { byId, element, select } from "./dom.js";
import { writeJson } from "./json.js";
import { initMarks } from "./marks.js";
import { currentQuestions, initQuestions } from "./questions.js";
import { currentRecord, initRecord } from "./record.js";
import { showSliders } from "./sliders.js";
import { asCurl, asPython } from "./snippets.js";
import { asKwargs } from "./tempering.js";

const MODE_NAMES = { causal: "one-way", bidirectional: "two-way" };
const SIDE_LETTERS = ["A", "B"];
const HEALTH_POLL_MS = 1000;

// What /health reports for the base model, and then for each adapter.
let models = [];
// The temperatures and the yes/no floor that the user has set with the sliders.
let overrides = {};
// The answers on display, as `{ sides, updateBars }`.
let latestResult;
// The keys of the sliders on display.
let sliderKeys = [];
// Aborts the request in flight when the user sends another.
let requestController;

// Wraps an action so that the page shows any error that the action throws.
function withErrorDisplay(action) {
  return async (event) => {
    byId("error").textContent = "";
    try {
      await action(event);
    } catch (error) {
      if (error.name !== "AbortError") byId("error").textContent = error.message;
    }
  };
}

// Returns the JSON body of a route's response, or throws an error that is worded for the user.
async function fetchJson(route, options = {}) {
  const key = byId("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Error("An API key is printable ASCII without spaces.");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;

  let response;
  try {
    response = await fetch(route, { headers, ...options });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server does not answer; check that it is running.");
  }
  const body = await response.json().catch(() => ({}));
  if (response.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
    if (key) throw new Error("The server refuses this API key.");
    throw new Error("This server needs its API key; enter it at the top.");
  }
  if (response.ok || body.warming) return body;
  throw new Error(body.detail ?? body.error ?? `The server answered ${response.status}.`);
}

// Creates the model and mode lists of one side. Side B starts hidden, and differs from side A: it
// has the first adapter, or the other attention mode if there is no adapter.
function sideSelector(letter, index) {
  const baseModel = models[0];
  const isSideB = index > 0;

  const modelChoices = models.map(({ model }) => ({ value: model, text: model }));
  const initialModel = models[Math.min(index, models.length - 1)].model;

  const modeChoices = [
    { value: "", text: "Usual mode" },
    ...baseModel.modes.map((mode) => ({ value: mode, text: MODE_NAMES[mode] })),
  ];
  const otherMode = baseModel.modes.find((mode) => mode !== baseModel.attention_mode);
  const initialMode = isSideB && models.length === 1 ? otherMode : "";

  return element(
    "div",
    { className: `line side-${index}`, hidden: isSideB },
    element("b", { className: "side-name" }, letter),
    select(`Model ${letter}`, modelChoices, initialModel),
    select(`Mode ${letter}`, modeChoices, initialMode),
  );
}

function showSideSelectors() {
  byId("sides").replaceChildren(...SIDE_LETTERS.map(sideSelector));
  const combinations = models.length * models[0].modes.length;
  byId("compare-label").hidden = combinations < 2;
}

// Waits until the server has warmed up, and updates `models` and the page from /health.
async function refreshModels() {
  let health = await fetchJson("health");
  while (health.warming) {
    byId("served").textContent = "The model is warming up…";
    await new Promise((resolve) => setTimeout(resolve, HEALTH_POLL_MS));
    health = await fetchJson("health");
  }
  const modelNames = () => models.map(({ model }) => model).join("\n");
  const previousNames = modelNames();
  models = [health, ...health.adapters];
  byId("served").textContent = [health.model, ...(health.notices ?? [])].join(" · ");
  byId("image-area").hidden = !health.images;
  if (modelNames() !== previousNames) showSideSelectors();
}

// Sends the request to the model and mode chosen in `selector`. Returns the side's response, with
// the server's settings that are needed to recompute its probabilities.
async function querySide(request, selector, index, signal) {
  const [model, mode] = [...selector.querySelectorAll("select")].map(({ value }) => value);
  const body = {
    ...request,
    model: models.length > 1 ? model : undefined,
    attention_mode: mode || undefined,
  };
  const response = await fetchJson("v1/systemone", {
    method: "POST",
    body: writeJson({ ...body, debug: true }),
    signal,
  });
  const { temperatures, contract } = models.find((served) => served.model === model);
  return {
    body,
    response,
    noulFloor: temperatures[response.attention_mode].noul_floor ?? 0,
    minProbability: contract.probability_floor,
    name: `${SIDE_LETTERS[index]}: ${model}, ${MODE_NAMES[response.attention_mode]}`,
  };
}

function usageText({ response: { usage, effort_used } }) {
  const text = `${usage.processed_input_tokens} tokens in ${Math.round(usage.latency_ms)} ms`;
  return effort_used.state_selection ? `${text}, record shortened` : text;
}

function scrollToAnswers() {
  // On a narrow screen the answers are below the form, so the focus moves to them as well.
  const top = (id) => byId(id).getBoundingClientRect().top;
  if (top("result") > top("request")) byId("answers-heading").focus();
  byId("answers-heading").scrollIntoView({ block: "nearest" });
}

async function submitRequest() {
  const request = { ...currentRecord(), questions: currentQuestions() };
  requestController?.abort();
  requestController = new AbortController();
  const { signal } = requestController;
  // The server may have reloaded its calibration since the last request.
  await refreshModels();

  byId("status").textContent = "Reading…";
  const selectors = [...byId("sides").children].filter((selector) => !selector.hidden);
  let sides;
  try {
    sides = await Promise.all(
      selectors.map((selector, index) => querySide(request, selector, index, signal)),
    );
  } catch (error) {
    if (!signal.aborted) {
      const status = latestResult ? "These are of the previous request." : "No answers.";
      byId("status").textContent = status;
    }
    throw error;
  }
  latestResult = { sides, updateBars: showAnswers(request, sides) };
  byId("status").textContent = sides.map(usageText).join(" / ");
  byId("answered").hidden = false;
  showCalibration();
  scrollToAnswers();
}

// Redraws the bars for the current overrides, and hides the snippet, which is now out of date.
function applyOverrides() {
  latestResult.updateBars(overrides);
  byId("reset").disabled = !asKwargs(overrides);
  byId("snippet").hidden = true;
  byId("copied").textContent = "";
}

function showCalibration() {
  sliderKeys = showSliders(latestResult.sides, overrides, applyOverrides);
  applyOverrides();
}

// Shows and copies side A's request, as written by `formatSnippet`, with the sliders' values.
async function copySnippet(formatSnippet) {
  const visibleOverrides = Object.entries(overrides).filter(([key]) => sliderKeys.includes(key));
  const kwargs = asKwargs(Object.fromEntries(visibleOverrides));
  const needsKey = !byId("key-form").hidden;
  const text = formatSnippet({ ...latestResult.sides[0].body, kwargs }, needsKey);
  byId("snippet").textContent = text;
  byId("snippet").hidden = false;
  try {
    await navigator.clipboard.writeText(text);
    byId("copied").textContent = "Copied.";
  } catch {
    // Browsers offer the clipboard only to secure origins.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copied").textContent = "Selected below; press Ctrl+C.";
  }
}

function onSubmit(formId, action) {
  byId(formId).onsubmit = (event) => {
    event.preventDefault();
    withErrorDisplay(action)();
  };
}

// /v1/models needs the API key if the server has one, so calling it tests the key.
const checkApiKey = () => fetchJson("v1/models");

async function connect() {
  await refreshModels();
  await checkApiKey();
}

initRecord(withErrorDisplay);
initQuestions(withErrorDisplay);
initMarks();
onSubmit("request", submitRequest);
onSubmit("key-form", async () => {
  await checkApiKey();
  byId("record").focus();
});
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    byId("request").requestSubmit();
  }
});
byId("compare").onchange = ({ target }) => {
  byId("sides").lastChild.hidden = !target.checked;
};
byId("copy-curl").onclick = () => copySnippet(asCurl);
byId("copy-python").onclick = () => copySnippet(asPython);
byId("reset").onclick = () => {
  overrides = {};
  showCalibration();
  byId("sliders").querySelector("input")?.focus();
};
withErrorDisplay(connect)();
