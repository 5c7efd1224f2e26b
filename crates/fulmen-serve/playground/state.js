// The page's state. Controls change it, and everything on the page is drawn from it. Requests are
// built from it too, so what the page shows is what it sends.

export const state = {
  // All that the user has entered, which drafts.js saves and restores. See `newDraft`.
  draft: undefined,
  // What /health reports for the base model and then for each adapter, with each one's `questions`
  // and `columns` from /v1/questions.
  models: [],
  // The answers on display, as `{ inputs, request, sides }`. See asking.js.
  result: undefined,
  isAsking: false,
};

const drawers = [];
const editListeners = [];

const SAMPLE_RECORD = "My parcel is a week late, and I was charged twice. I want my money back.";

// `questions` has the fields `isJson`, `cards` and `json`, which cards.js describes.
export function newDraft(questions) {
  return {
    record: SAMPLE_RECORD,
    // Data URLs. `null` keeps the number of an image that is gone but still referred to.
    images: [],
    ...questions,
    // Until the user edits the questions, they follow the served model's own.
    hasEditedQuestions: false,
    isComparing: false,
    // The model and the attention mode of sides A and B. `null` leaves the choice to sides.js.
    sides: [
      { model: null, mode: null },
      { model: null, mode: null },
    ],
    // The values that the user has set with the sliders, by the slider's key.
    overrides: {},
    editedAt: Date.now(),
  };
}

export function haveSameItems(first, second) {
  return first.length === second.length && first.every((item, index) => item === second[index]);
}

// Calls `draw` after each change of the state. With `dependencies`, a function that returns a list,
// it is called only if an item of that list has changed.
export function onRedraw(draw, dependencies) {
  let drawn;
  drawers.push(() => {
    const current = dependencies?.();
    if (drawn && haveSameItems(drawn, current)) return;
    drawn = current;
    draw();
  });
}

export function redraw() {
  if (!state.draft) return;
  for (const draw of drawers) draw();
}

export function onEdit(listener) {
  editListeners.push(listener);
}

// Applies a user's changes to the draft.
export function edit(changes) {
  state.draft = { ...state.draft, ...changes, editedAt: Date.now() };
  for (const listener of editListeners) listener();
  redraw();
}
