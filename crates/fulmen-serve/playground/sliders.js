// A slider for each temperature that the answers use, and one for the yes/no floor.

import { byId, element } from "./dom.js";
import { subject } from "./tempering.js";

const NAMES = { choice: "Choice temperature", noul: "Yes/no temperature", score: "Score temperature", image: "Image temperature" };
// From 0.05 to 20, evenly in the logarithm.
const TEMPERATURE = { min: -1, max: 1, step: 0.01, value: (place) => Number((20 ** place).toPrecision(3)), place: (value) => Math.log(value) / Math.log(20) };
const FLOOR = { min: 0.5, max: 0.99, step: 0.01, value: (place) => (place > 0.5 ? place : 0), place: (value) => Math.max(value, 0.5) };

const spelled = (value) => (value ? String(Number(value.toPrecision(3))) : "off");

// Moving one sets its key in `moved`, and calls `changed`. Returns their keys.
export function showSliders(sides, moved, changed) {
  const keys = [];
  const slider = (key, name, { value, place, ...range }, served) => {
    keys.push(key);
    const values = moved[key] === undefined ? served : [moved[key]];
    const output = element("output", {}, [...new Set(values.map(spelled))].join(" / "));
    const input = element("input", { type: "range", ...range, value: place(values[0]), ariaLabel: name, ariaValueText: output.value });
    input.oninput = () => {
      moved[key] = value(input.valueAsNumber);
      output.value = input.ariaValueText = spelled(moved[key]);
      changed();
    };
    return element("div", { className: "slider" }, element("span", {}, name), input, output);
  };
  const { response } = sides[0];
  const ids = Object.keys(response.answers).filter((id) => response.answers[id].type !== "box");
  const temperatures = Object.entries(NAMES).flatMap(([key, name]) => {
    const own = ids.filter((id) => subject(response, id) === key);
    const served = sides.flatMap((side) => own.map((id) => side.response.debug[id][0].temperature));
    return own.length ? [slider(key, name, TEMPERATURE, served)] : [];
  });
  const hasNoul = ids.some((id) => response.answers[id].type === "noul");
  const floors = hasNoul ? [slider("floor", "Yes/no floor", FLOOR, sides.map((side) => side.floor))] : [];
  byId("sliders").replaceChildren(...temperatures, ...floors);
  return keys;
}
