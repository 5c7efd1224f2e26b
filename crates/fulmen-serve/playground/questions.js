// The editor for a request's questions, which is either a form or a JSON text area.

import { button, byId, element, select } from "./dom.js";
import { parseJson, writeJson } from "./json.js";

const QUESTION_TYPES = [
  { value: "choice", text: "Choice" },
  { value: "noul", text: "Yes/no" },
  { value: "score", text: "Score" },
  { value: "box", text: "Box" },
];

// An option of a choice, or a level of a score. A level's description is not used.
const option = (name = "", description = "") => ({ name, description });

// The form's contents. A draft is one question while it is being edited.
let drafts = [
  {
    id: "team",
    type: "choice",
    instructions: "Which team should handle this?",
    options: [
      option("billing", "payments"),
      option("shipping", "deliveries"),
      option("product", "item quality"),
    ],
  },
  {
    id: "refund",
    type: "noul",
    instructions: "Does the customer ask for money back?",
    options: [],
  },
  {
    id: "mood",
    type: "score",
    instructions: "What is the customer's mood?",
    options: [option("upset"), option("neutral"), option("pleased")],
  },
];

// Builds a Map, and throws if a name occurs twice. `pluralNoun` names the entries in the error.
function mapWithUniqueNames(entries, pluralNoun) {
  const map = new Map();
  for (const [name, value] of entries) {
    if (map.has(name)) throw new Error(`Two ${pluralNoun} are called "${name}"; rename one.`);
    map.set(name, value);
  }
  return map;
}

// Converts a draft to a request's question. Blank options are left out.
function toQuestion({ id, type, instructions, options }) {
  const question = new Map();
  question.set("type", type);
  question.set("instructions", instructions);
  if (type === "score") {
    const levels = options.map(({ name }) => name).filter(Boolean);
    question.set("criteria", levels);
  } else if (type === "choice") {
    const entries = options
      .filter(({ name, description }) => name || description)
      .map(({ name, description }) => [name, description || null]);
    question.set("criteria", mapWithUniqueNames(entries, `options of ${id}`));
  }
  return question;
}

function optionsOf(criteria) {
  if (criteria instanceof Map) {
    return [...criteria].map(([name, description]) => option(name, description ?? ""));
  }
  const levels = Array.isArray(criteria) ? criteria : [criteria];
  return levels.map((level) => option(level));
}

const isOneLineText = (value) => typeof value === "string" && !/[\r\n]/.test(value);

// Converts a request's question to a draft. Throws if the form would lose any part of the question.
function toDraft([id, question]) {
  const fields = question instanceof Map ? question : new Map([[id, question]]);
  const {
    type = "choice",
    instructions = "",
    criteria = [],
    ...otherFields
  } = Object.fromEntries(fields);
  const options = optionsOf(criteria);
  const draft = { id, type, instructions, options };

  const texts = [instructions, ...options.flatMap(({ name, description }) => [name, description])];
  const keepsCriteria = () =>
    writeJson(toQuestion(draft).get("criteria") ?? null) === writeJson(criteria);
  const fitsForm =
    texts.every(isOneLineText) &&
    (!fields.has("criteria") || keepsCriteria()) &&
    Object.keys(otherFields).length === 0 &&
    QUESTION_TYPES.some(({ value }) => value === type);
  if (!fitsForm) throw new Error(`The form cannot hold all of question "${id}", so it stays JSON.`);
  return draft;
}

function questionsFromForm() {
  const entries = drafts.map((draft) => [draft.id, toQuestion(draft)]);
  return mapWithUniqueNames(entries, "questions");
}

function questionsFromJson() {
  let parsed;
  try {
    parsed = parseJson(byId("question-json").value);
  } catch (error) {
    throw new Error(`The questions are not JSON: ${error.message}`);
  }
  if (parsed instanceof Map) return parsed;
  throw new Error("The questions must be an object, by id.");
}

// Returns a Map from id to question, from whichever editor is open.
export function currentQuestions() {
  return byId("as-json").checked ? questionsFromJson() : questionsFromForm();
}

// Creates a text input that edits `object[key]` in place.
function textField(object, key, label, className = "") {
  return element("input", {
    type: "text",
    value: object[key],
    ariaLabel: label,
    placeholder: label,
    className,
    oninput: ({ target }) => {
      object[key] = target.value;
    },
  });
}

const line = (...children) => element("div", { className: "line" }, ...children);
const removeButton = (ariaLabel, remove) => button("×", remove, { className: "quiet", ariaLabel });

function questionCard(draft, cardIndex) {
  // Returns a handler that applies an edit and rebuilds the form. Rebuilding loses the focus, so
  // the handler then focuses the last element of this card that matches `focusSelector`.
  const editHandler = (edit, focusSelector) => () => {
    edit();
    showForm();
    const card = byId("questions").children[cardIndex];
    const matches = card ? [...card.querySelectorAll(focusSelector)] : [];
    const focusTarget = matches.pop() ?? byId("add-question");
    focusTarget.focus();
  };
  const isChoice = draft.type === "choice";
  const hasOptions = isChoice || draft.type === "score";

  const typeSelect = select("Type", QUESTION_TYPES, draft.type);
  typeSelect.onchange = editHandler(() => (draft.type = typeSelect.value), "select");
  const addOption = editHandler(() => draft.options.push(option()), ".short");
  const removeQuestion = editHandler(() => drafts.splice(cardIndex, 1), "select");

  const optionLine = (editedOption, index) => {
    const removeOption = editHandler(() => draft.options.splice(index, 1), "button");
    return line(
      textField(editedOption, "name", isChoice ? "Option" : `Level ${index}`, "short"),
      isChoice && textField(editedOption, "description", "Description"),
      removeButton(`Remove option ${index + 1}`, removeOption),
    );
  };
  return element(
    "fieldset",
    { className: "question", ariaLabel: `Question ${cardIndex + 1}` },
    line(
      textField(draft, "id", "Id"),
      typeSelect,
      removeButton(`Remove question ${cardIndex + 1}`, removeQuestion),
    ),
    textField(draft, "instructions", draft.type === "box" ? "What to find" : "Instructions"),
    hasOptions && draft.options.map(optionLine),
    hasOptions && button(isChoice ? "+ option" : "+ level", addOption, { className: "quiet" }),
  );
}

function showForm() {
  byId("questions").replaceChildren(...drafts.map(questionCard));
}

function addQuestion() {
  let number = drafts.length + 1;
  while (drafts.some(({ id }) => id === `q${number}`)) number += 1;
  drafts.push({ id: `q${number}`, type: "noul", instructions: "", options: [option(), option()] });
  showForm();
  byId("questions").lastChild.querySelector("input").focus();
}

// Switches between the form and the JSON text area.
function switchEditor({ target: checkbox }) {
  const wantsJson = checkbox.checked;
  // The conversion may throw, so the checkbox keeps its old state until the conversion succeeds.
  checkbox.checked = !wantsJson;
  if (wantsJson) {
    byId("question-json").value = writeJson(questionsFromForm(), "  ");
  } else {
    drafts = [...questionsFromJson()].map(toDraft);
  }
  checkbox.checked = wantsJson;
  byId("question-form").hidden = wantsJson;
  byId("question-json").hidden = !wantsJson;
  showForm();
}

// `withErrorDisplay` wraps an action so that the page shows any error that the action throws.
export function initQuestions(withErrorDisplay) {
  showForm();
  byId("add-question").onclick = addQuestion;
  byId("as-json").onchange = withErrorDisplay(switchEditor);
}
