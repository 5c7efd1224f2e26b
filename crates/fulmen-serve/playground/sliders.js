// The sliders for the temperatures and the yes/no floor. Moving one asks the server again, because
// a temperature also decides which questions are read twice, and which answers are automated.

import { ask } from "./asking.js";
import { byId, element, setText } from "./dom.js";
import { attempt } from "./errors.js";
import { edit, onRedraw, state } from "./state.js";

// How long a slider must rest before its value is sent.
const REST_MS = 120;
const MAX_TEMPERATURE = 20;

// A scale converts between a slider's position and its value. This one is logarithmic, and runs
// from 0.05 to 20.
const TEMPERATURE_SCALE = {
  range: { min: -1, max: 1, step: 0.01 },
  toValue: (position) => Number((MAX_TEMPERATURE ** position).toPrecision(3)),
  toPosition: (value) => Math.log(value) / Math.log(MAX_TEMPERATURE),
};

// The leftmost position gives the value 0, which turns the floor off.
const FLOOR_SCALE = {
  range: { min: 0.5, max: 0.99, step: 0.01 },
  toValue: (position) => (position > 0.5 ? position : 0),
  toPosition: (value) => Math.max(value, 0.5),
};

// The keys are those of a draft's `overrides`.
const SETTINGS = [
  { key: "choice", label: "Choice temperature", scale: TEMPERATURE_SCALE },
  { key: "noul", label: "Yes/no temperature", scale: TEMPERATURE_SCALE },
  { key: "score", label: "Score temperature", scale: TEMPERATURE_SCALE },
  { key: "image", label: "Image temperature", scale: TEMPERATURE_SCALE },
  { key: "floor", label: "Yes/no floor", scale: FLOOR_SCALE },
];

function formatValue(value) {
  return value ? String(Number(value.toPrecision(3))) : "off";
}

// Lists the values that the server used for the setting `key` in one side's answers.
function valuesUsed(key, { response, served }) {
  const values = [];
  for (const [id, { type }] of Object.entries(response.answers)) {
    if (type === "box") continue;
    if (key === (response.usage.images ? "image" : type)) {
      values.push(response.debug[id][0].temperature);
    } else if (key === "floor" && type === "noul") {
      const servedFloor = served.temperatures[response.attention_mode].noul_floor;
      values.push(response.effort_used.noul_floor ?? servedFloor);
    }
  }
  return values;
}

// A slider is shown if it affects the answers, or if its value is sent with the next request.
function valuesToShow(key) {
  const override = state.draft.overrides[key];
  if (override !== undefined) return [override];
  return state.result?.sides.flatMap((side) => valuesUsed(key, side)) ?? [];
}

function setOverrides(overrides) {
  edit({ overrides });
  attempt("sliders", () => ask(REST_MS));
}

// Adds a slider, which is never rebuilt, so that new answers do not interrupt a drag.
function addSlider({ key, label, scale }) {
  const input = element("input", { type: "range", ...scale.range, ariaLabel: label });
  const output = element("output");
  const view = element("div", { className: "slider" }, element("span", {}, label), output, input);
  byId("sliders").append(view);

  input.oninput = () => {
    setOverrides({ ...state.draft.overrides, [key]: scale.toValue(input.valueAsNumber) });
  };
  onRedraw(() => {
    const values = valuesToShow(key);
    view.hidden = values.length === 0;
    if (view.hidden) return;
    const text = [...new Set(values.map(formatValue))].join(" / ");
    setText(output, text);
    output.classList.toggle("overridden", key in state.draft.overrides);
    input.ariaValueText = text;
    input.value = scale.toPosition(values[0]);
  });
}

export function initSliders() {
  for (const setting of SETTINGS) addSlider(setting);
  onRedraw(() => {
    byId("calibration").hidden = [...byId("sliders").children].every(({ hidden }) => hidden);
    byId("reset").disabled = Object.keys(state.draft.overrides).length === 0;
  });
  byId("reset").onclick = () => {
    setOverrides({});
    byId("sliders").querySelector(".slider:not([hidden]) input")?.focus();
  };
}
