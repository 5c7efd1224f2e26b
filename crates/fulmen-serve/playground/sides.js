// The controls for the two "sides", A and B, that the page can compare. Each side is a model and an
// attention mode.

import { byId, element, select, setText } from "./dom.js";
import { edit, onRedraw, state } from "./state.js";

export const MODE_NAMES = { causal: "one-way", bidirectional: "two-way" };
const LETTERS = ["A", "B"];
// The mode of a side whose requests name none.
const USUAL_MODE = "";

const canCompare = () => state.models.flatMap(({ modes }) => modes).length > 1;

// Gives a side what the user has chosen, as far as the server offers it now. By default, side B
// differs from A: it has the first adapter, or the other attention mode if there is no adapter.
function resolveSide(chosen, index) {
  const { models } = state;
  const defaultModel = models[index] ?? models[0];
  const served = models.find(({ model }) => model === chosen.model) ?? defaultModel;
  const otherMode = served.modes.find((mode) => mode !== served.attention_mode);
  const defaultMode = models[index] ? USUAL_MODE : (otherMode ?? USUAL_MODE);
  const mode = [USUAL_MODE, ...served.modes].includes(chosen.mode) ? chosen.mode : defaultMode;
  return { letter: LETTERS[index], served, mode };
}

// Returns `{ letter, served, mode }` for each side in use. `served` is one of `state.models`.
export function currentSides() {
  if (state.models.length === 0) return [];
  const count = state.draft.isComparing && canCompare() ? 2 : 1;
  return state.draft.sides.slice(0, count).map(resolveSide);
}

function sideSelector({ letter, served, mode }, index) {
  const modelChoices = state.models.map(({ model }) => ({ value: model, text: model }));
  const modeChoices = [
    { value: USUAL_MODE, text: "Usual mode" },
    ...served.modes.map((value) => ({ value, text: MODE_NAMES[value] })),
  ];
  const list = (label, field, choices, selectedValue) => {
    const node = select(`${label} ${letter}`, choices, selectedValue);
    node.id = `${field}-${letter}`;
    node.onchange = () => {
      const { sides } = state.draft;
      edit({ sides: sides.with(index, { ...sides[index], [field]: node.value }) });
      // The edit has replaced the list, which loses the focus.
      byId(node.id).focus();
    };
    return node;
  };
  return element(
    "div",
    { className: `line side-${index}` },
    element("b", { className: "side-name" }, letter),
    list("Model", "model", modelChoices, served.model),
    list("Mode", "mode", modeChoices, mode),
  );
}

// Says which of the user's choices the server no longer offers.
function unservedText(sides) {
  const sentences = [];
  for (const [index, { letter, served, mode }] of sides.entries()) {
    const chosen = state.draft.sides[index];
    if (chosen.model && chosen.model !== served.model) {
      sentences.push(`${chosen.model} is not served now, so ${letter} asks ${served.model}.`);
    }
    if (chosen.mode && chosen.mode !== mode) {
      sentences.push(`${served.model} does not read ${MODE_NAMES[chosen.mode]}.`);
    }
  }
  return sentences.join(" ");
}

function showSides() {
  const sides = currentSides();
  byId("reading").hidden = sides.length === 0;
  byId("compare-label").hidden = !canCompare();
  byId("compare").checked = sides.length > 1;
  byId("sides").replaceChildren(...sides.map(sideSelector));
  setText(byId("unserved"), unservedText(sides));
}

export function initSides() {
  const offers = () => state.models.map(({ fingerprint }) => fingerprint);
  onRedraw(showSides, () => [state.draft.sides, state.draft.isComparing, ...offers()]);
  byId("compare").onchange = ({ target }) => edit({ isComparing: target.checked });
}
