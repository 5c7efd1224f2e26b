// Asks the server, and joins the parts of the page.

import { showAnswers } from "./answers.js";
import { byId, element, select } from "./dom.js";
import { write } from "./json.js";
import { startMarks } from "./marks.js";
import { questions, startQuestions } from "./questions.js";
import { record, startRecord } from "./record.js";
import { showSliders } from "./sliders.js";
import { asCurl, asPython } from "./snippets.js";
import { asKwargs } from "./tempering.js";

const MODES = { causal: "one-way", bidirectional: "two-way" };

// What /health says of each model, the temperatures and floor that the user has moved, and the latest answers with their sliders.
let [models, moved, shown, sliders, asking] = [[], {}, undefined, [], undefined];

const guard = (action) => async (event) => {
  byId("error").textContent = "";
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") byId("error").textContent = error.message;
  }
};

async function call(route, options = {}) {
  const key = byId("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Error("An API key is printable ASCII without spaces.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { headers, ...options }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer; check that it is running.");
  });
  const body = await response.json().catch(() => ({}));
  if (response.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
    throw new Error(key ? "The server refuses this API key." : "This server needs its API key; enter it at the top.");
  }
  if (response.ok || body.warming) return body;
  throw new Error(body.detail ?? body.error ?? `The server answered ${response.status}.`);
}

function showSides() {
  const modes = [["", "Usual mode"], ...models[0].modes.map((mode) => [mode, MODES[mode]])];
  const side = (letter, at) => {
    const model = select(`Model ${letter}`, models.map(({ model }) => [model, model]), models[Math.min(at, models.length - 1)].model);
    const otherMode = models[0].modes.find((mode) => mode !== models[0].attention_mode);
    const mode = select(`Mode ${letter}`, modes, at && models.length === 1 ? otherMode : "");
    return element("div", { className: `line side-${at}`, hidden: at > 0 }, element("b", { className: "side-name" }, letter), model, mode);
  };
  byId("sides").replaceChildren(...["A", "B"].map(side));
  byId("compare-label").hidden = models.length * models[0].modes.length < 2;
}

async function readHealth() {
  let health = await call("health");
  while (health.warming) {
    byId("served").textContent = "The model is warming up…";
    await new Promise((resolve) => setTimeout(resolve, 1000));
    health = await call("health");
  }
  const names = () => models.map(({ model }) => model).join("\n");
  const before = names();
  models = [health, ...health.adapters];
  byId("served").textContent = [health.model, ...health.notices].join(" · ");
  byId("image-area").hidden = !health.images;
  if (names() !== before) showSides();
}

async function ask() {
  const request = { ...record(), questions: questions() };
  asking?.abort();
  const { signal } = (asking = new AbortController());
  // The calibration may have been reloaded since.
  await readHealth();
  const askSide = async (line, at) => {
    const [model, mode] = [...line.querySelectorAll("select")].map(({ value }) => value);
    const body = { ...request, model: models.length > 1 ? model : undefined, attention_mode: mode || undefined };
    const response = await call("v1/systemone", { method: "POST", body: write({ ...body, debug: true }), signal });
    const { temperatures, contract } = models.find((own) => own.model === model);
    const [floor, leastShare] = [temperatures[response.attention_mode].noul_floor ?? 0, contract.probability_floor];
    return { body, response, floor, leastShare, name: `${"AB"[at]}: ${model}, ${MODES[response.attention_mode]}` };
  };
  byId("status").textContent = "Reading…";
  const sides = await Promise.all([...byId("sides").children].filter((line) => !line.hidden).map(askSide)).catch((error) => {
    if (!signal.aborted) byId("status").textContent = shown ? "These are of the previous request." : "No answers.";
    throw error;
  });
  shown = { sides, fill: showAnswers(request, sides) };
  const cost = ({ response: { usage, effort_used } }) =>
    `${usage.processed_input_tokens} tokens in ${Math.round(usage.latency_ms)} ms${effort_used.state_selection ? ", record shortened" : ""}`;
  byId("status").textContent = sides.map(cost).join(" / ");
  byId("answered").hidden = false;
  showCalibration();
  if (byId("result").getBoundingClientRect().top > byId("request").getBoundingClientRect().top) byId("answers-heading").focus();
  byId("answers-heading").scrollIntoView({ block: "nearest" });
}

function showCalibration() {
  const changed = () => {
    shown.fill(moved);
    byId("reset").disabled = !asKwargs(moved);
    [byId("snippet").hidden, byId("copied").textContent] = [true, ""];
  };
  sliders = showSliders(shown.sides, moved, changed);
  changed();
}

async function copy(spell) {
  const inUse = Object.fromEntries(Object.entries(moved).filter(([key]) => sliders.includes(key)));
  const text = spell({ ...shown.sides[0].body, kwargs: asKwargs(inUse) }, !byId("key-form").hidden);
  Object.assign(byId("snippet"), { textContent: text, hidden: false });
  try {
    await navigator.clipboard.writeText(text);
    byId("copied").textContent = "Copied.";
  } catch {
    // Only a secure origin has a clipboard.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copied").textContent = "Selected below; press Ctrl+C.";
  }
}

function onSubmit(id, action) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    guard(action)();
  };
}

startRecord(guard);
startQuestions(guard);
startMarks();
onSubmit("request", ask);
onSubmit("key-form", async () => {
  await call("v1/models");
  byId("record").focus();
});
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    byId("request").requestSubmit();
  }
});
byId("compare").onchange = ({ target }) => (byId("sides").lastChild.hidden = !target.checked);
byId("copy-curl").onclick = () => copy(asCurl);
byId("copy-python").onclick = () => copy(asPython);
byId("reset").onclick = () => {
  moved = {};
  showCalibration();
  byId("sliders").querySelector("input")?.focus();
};
// The list of models needs the key, if there is one.
guard(() => readHealth().then(() => call("v1/models")))();
