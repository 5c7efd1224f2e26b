// The editor for a request's questions, which is either a form of cards or a JSON text area.

import {
  QUESTION_TYPES,
  editorFor,
  newCard,
  newOption,
  questionsOf,
  switchedToForm,
  switchedToJson,
} from "./cards.js";
import { button, byId, element, removeButton, select, setValue } from "./dom.js";
import { attempt, errorPlace } from "./errors.js";
import { writeJson } from "./json.js";
import { saveDraft, saveStatus, startDraft } from "./saving.js";
import { currentSides } from "./sides.js";
import { edit, onEdit, onRedraw, redraw, state } from "./state.js";

const editQuestions = (changes = {}) => edit({ ...changes, hasEditedQuestions: true });

// Returns a draft's questions as JSON text, or undefined if they have an error.
export function questionsText(draft) {
  try {
    return writeJson(questionsOf(draft));
  } catch {
    return undefined;
  }
}

// Returns the editor's fields for the questions that side A's model was trained on, or else the
// first served model that has any. Returns undefined if the editor has those questions already.
function ownQuestionsToOffer() {
  const candidates = [currentSides()[0]?.served, ...state.models];
  const questions = candidates.find((served) => served?.questions?.size > 0)?.questions;
  if (!questions) return undefined;
  const editor = editorFor(questions);
  return questionsText(editor) === questionsText(state.draft) ? undefined : editor;
}

// Puts in the model's own questions, unless the user has written any.
export function followOwnQuestions() {
  const editor = !state.draft.hasEditedQuestions && ownQuestionsToOffer();
  if (!editor) return;
  state.draft = { ...state.draft, ...editor };
  if (saveStatus() !== "new") saveDraft();
}

// Puts in the model's own questions. The user's stay behind in a draft of their own.
async function useOwnQuestions() {
  const changes = { ...ownQuestionsToOffer(), hasEditedQuestions: false, editedAt: Date.now() };
  await startDraft({ ...state.draft, ...changes });
}

// Creates a text input that edits `object[key]` in place, so that the form need not be rebuilt.
function textField(object, key, label, className = "") {
  return element("input", {
    type: "text",
    value: object[key],
    ariaLabel: label,
    placeholder: label,
    className,
    oninput: ({ target }) => {
      object[key] = target.value;
      editQuestions();
    },
  });
}

const line = (...children) => element("div", { className: "line" }, ...children);

function cardView(card, cardIndex) {
  // Returns a handler that applies a change and rebuilds the form. Rebuilding loses the focus, so
  // the handler then focuses the last element of this card that matches `focusSelector`.
  const rebuildAfter = (change, focusSelector) => () => {
    const cards = [...state.draft.cards];
    change(cards);
    editQuestions({ cards });
    const view = byId("questions").children[cardIndex];
    const matches = view ? [...view.querySelectorAll(focusSelector)] : [];
    const focusTarget = matches.pop() ?? byId("add-question");
    focusTarget.focus();
  };
  const isChoice = card.type === "choice";
  const isBox = card.type === "box";
  const hasOptions = isChoice || card.type === "score";

  const typeSelect = select("Type", QUESTION_TYPES, card.type);
  typeSelect.onchange = rebuildAfter(() => (card.type = typeSelect.value), "select");
  const thresholdField = textField(card, "threshold", "Threshold", "threshold");
  thresholdField.title = "From 0 to 1. The answer's decision says whether it reaches this.";
  const addOption = rebuildAfter(() => card.options.push(newOption()), ".short");
  const removeCard = rebuildAfter((cards) => cards.splice(cardIndex, 1), "select");

  const optionLine = (option, index) => {
    const removeOption = rebuildAfter(() => card.options.splice(index, 1), "button");
    return line(
      textField(option, "name", isChoice ? "Option" : `Level ${index}`, "short"),
      isChoice && textField(option, "description", "Description"),
      removeButton(`Remove option ${index + 1}`, removeOption),
    );
  };
  return element(
    "fieldset",
    { className: "question", ariaLabel: `Question ${cardIndex + 1}` },
    line(
      textField(card, "id", "Id"),
      typeSelect,
      !isBox && thresholdField,
      removeButton(`Remove question ${cardIndex + 1}`, removeCard),
    ),
    errorPlace(`question ${card.id}`),
    textField(card, "instructions", isBox ? "What to find" : "Instructions"),
    hasOptions && card.options.map(optionLine),
    hasOptions && button(isChoice ? "+ option" : "+ level", addOption, { className: "quiet" }),
  );
}

function showCards() {
  byId("questions").replaceChildren(...state.draft.cards.map(cardView));
}

function showEditor() {
  const { isJson, json, cards } = state.draft;
  byId("as-json").checked = isJson;
  byId("question-form").hidden = isJson;
  byId("question-json").hidden = !isJson;
  setValue(byId("question-json"), json);
  byId("own-questions").hidden = !ownQuestionsToOffer();
  // A card's errors are addressed by its id, which the user may just have changed.
  for (const [index, place] of byId("questions").querySelectorAll("[data-place]").entries()) {
    place.dataset.place = `question ${cards[index].id}`;
  }
}

function addQuestion() {
  const { cards } = state.draft;
  let number = cards.length + 1;
  while (cards.some(({ id }) => id === `q${number}`)) number += 1;
  editQuestions({ cards: [...cards, newCard(`q${number}`)] });
  byId("questions").lastChild.querySelector("input").focus();
}

function switchEditor() {
  const { draft } = state;
  try {
    edit(draft.isJson ? switchedToForm(draft) : switchedToJson(draft));
  } catch (error) {
    // This puts the checkbox back. The error stays beside it, whichever card is at fault.
    redraw();
    const cause = draft.isJson ? "" : "The form cannot become JSON yet. ";
    throw new Error(cause + error.message);
  }
}

export function initQuestions() {
  // An edit may choose another model.
  onEdit(followOwnQuestions);
  onRedraw(showCards, () => [state.draft.cards]);
  onRedraw(showEditor);
  byId("add-question").onclick = addQuestion;
  byId("as-json").onchange = () => attempt("questions", switchEditor);
  byId("own-questions").onclick = () => attempt("questions", useOwnQuestions);
  byId("question-json").oninput = ({ target }) => editQuestions({ json: target.value });
}
