// Shows a slider for each temperature that the answers use, and one for the yes/no floor.

import { byId, element } from "./dom.js";
import { temperatureKey } from "./tempering.js";

const TEMPERATURE_LABELS = {
  choice: "Choice temperature",
  noul: "Yes/no temperature",
  score: "Score temperature",
  image: "Image temperature",
};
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

function formatValue(value) {
  return value ? String(Number(value.toPrecision(3))) : "off";
}

// Lists the settings that affect these answers, each with the values that the server used.
function settingsInUse(sides) {
  const { response } = sides[0];
  const ids = Object.keys(response.answers).filter((id) => response.answers[id].type !== "box");
  const settings = [];
  for (const [key, label] of Object.entries(TEMPERATURE_LABELS)) {
    const affectedIds = ids.filter((id) => temperatureKey(response, id) === key);
    if (affectedIds.length === 0) continue;
    const servedValues = sides.flatMap((side) =>
      affectedIds.map((id) => side.response.debug[id][0].temperature),
    );
    settings.push({ key, label, scale: TEMPERATURE_SCALE, servedValues });
  }
  if (ids.some((id) => response.answers[id].type === "noul")) {
    const servedValues = sides.map((side) => side.noulFloor);
    settings.push({ key: "floor", label: "Yes/no floor", scale: FLOOR_SCALE, servedValues });
  }
  return settings;
}

function slider({ key, label, scale, servedValues }, overrides, onChange) {
  const values = overrides[key] === undefined ? servedValues : [overrides[key]];
  const output = element("output", {}, [...new Set(values.map(formatValue))].join(" / "));
  const input = element("input", {
    type: "range",
    ...scale.range,
    value: scale.toPosition(values[0]),
    ariaLabel: label,
    ariaValueText: output.value,
  });
  input.oninput = () => {
    overrides[key] = scale.toValue(input.valueAsNumber);
    const text = formatValue(overrides[key]);
    input.ariaValueText = text;
    output.value = text;
    onChange();
  };
  return element("div", { className: "slider" }, element("span", {}, label), input, output);
}

// Shows the sliders and returns their keys. Moving a slider stores its value under its key in
// `overrides`, and then calls `onChange`.
export function showSliders(sides, overrides, onChange) {
  const settings = settingsInUse(sides);
  const sliders = settings.map((setting) => slider(setting, overrides, onChange));
  byId("sliders").replaceChildren(...sliders);
  return settings.map(({ key }) => key);
}
