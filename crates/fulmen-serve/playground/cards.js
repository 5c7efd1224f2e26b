// Converts between a request's questions and the two editors. A draft has `cards`, which are the
// questions in the form, and `json`, which is the text of the JSON editor. `isJson` says which of
// them is in use. A card also keeps what its type hides, such as the options of a former choice.

import { PlacedError } from "./errors.js";
import { DuplicateKeyError, parseJson, writeJson } from "./json.js";

export const QUESTION_TYPES = [
  { value: "choice", text: "Choice" },
  { value: "noul", text: "Yes/no" },
  { value: "score", text: "Score" },
  { value: "box", text: "Box" },
];

const SAMPLE_QUESTIONS = `{
  "team": {
    "instructions": "Which team should handle this?",
    "criteria": {"billing": "payments", "shipping": "deliveries", "product": "item quality"}
  },
  "refund": {"type": "noul", "instructions": "Does the customer ask for money back?"},
  "mood": {
    "type": "score",
    "instructions": "What is the customer's mood?",
    "criteria": ["upset", "neutral", "pleased"]
  }
}`;

// An option of a choice, or a level of a score. A level's description is hidden.
export const newOption = (name = "", description = "") => ({ name, description });

export function newCard(id) {
  const options = [newOption(), newOption()];
  return { id, type: "noul", instructions: "", threshold: "", options };
}

// Returns a copy of a card with `change` applied to each text that reaches a prompt.
export function mapCardTexts(card, change) {
  const options = card.options.map(({ name, description }) =>
    newOption(change(name), change(description)),
  );
  return { ...card, instructions: change(card.instructions), options };
}

const cardError = (card, message) => new PlacedError(message, `question ${card.id}`, "questions");

// Returns the `criteria` of a card's question, if its type has any. Blank options are left out.
function criteriaOf(card) {
  if (card.type === "score") return card.options.map(({ name }) => name).filter(Boolean);
  if (card.type !== "choice") return undefined;
  const criteria = new Map();
  for (const { name, description } of card.options) {
    if (!name && !description) continue;
    if (criteria.has(name)) throw cardError(card, `Two options are called "${name}"; rename one.`);
    criteria.set(name, description || null);
  }
  return criteria;
}

const isThreshold = (text) => Number(text) >= 0 && Number(text) <= 1;

function thresholdOf(card) {
  if (card.type === "box" || card.threshold.trim() === "") return undefined;
  if (isThreshold(card.threshold)) return Number(card.threshold);
  throw cardError(card, "A threshold is a number from 0 to 1, such as 0.9.");
}

function questionsFromCards(cards) {
  const questions = new Map();
  for (const card of cards) {
    if (questions.has(card.id)) {
      throw cardError(card, `Two questions are called "${card.id}"; rename one.`);
    }
    const fields = {
      type: card.type,
      instructions: card.instructions,
      criteria: criteriaOf(card),
      threshold: thresholdOf(card),
    };
    const givenFields = Object.entries(fields).filter(([, value]) => value !== undefined);
    questions.set(card.id, new Map(givenFields));
  }
  return questions;
}

function questionsFromJson(text) {
  let parsed;
  try {
    parsed = parseJson(text);
  } catch (error) {
    const prefix = error instanceof DuplicateKeyError ? "" : "The questions are not JSON: ";
    throw new PlacedError(prefix + error.message, "questions");
  }
  if (parsed instanceof Map) return parsed;
  throw new PlacedError("The questions must be an object, by id.", "questions");
}

// Returns a Map from id to question, from whichever editor is in use.
export function questionsOf({ isJson, cards, json }) {
  return isJson ? questionsFromJson(json) : questionsFromCards(cards);
}

function optionsOf(criteria) {
  if (criteria instanceof Map) {
    return [...criteria].map(([name, description]) => newOption(name, description ?? ""));
  }
  const levels = Array.isArray(criteria) ? criteria : [criteria];
  return levels.map((level) => newOption(level));
}

const isOneLineText = (value) => typeof value === "string" && !/[\r\n]/.test(value);

// Converts a question to a card. Returns undefined if the form would lose any part of it.
function cardOf([id, question]) {
  if (!(question instanceof Map)) return undefined;
  const {
    type = "choice",
    instructions = "",
    criteria,
    threshold,
    ...otherFields
  } = Object.fromEntries(question);
  const options = criteria === undefined ? [] : optionsOf(criteria);
  const thresholdText = threshold === undefined ? "" : writeJson(threshold);
  const card = { id, type, instructions, threshold: thresholdText, options };

  const optionTexts = options.flatMap(({ name, description }) => [name, description]);
  const fitsForm =
    [id, instructions, ...optionTexts].every(isOneLineText) &&
    QUESTION_TYPES.some(({ value }) => value === type) &&
    Object.keys(otherFields).length === 0 &&
    (threshold === undefined || (type !== "box" && isThreshold(thresholdText))) &&
    (criteria === undefined || keepsCriteria(card, criteria));
  return fitsForm ? card : undefined;
}

function keepsCriteria(card, criteria) {
  // A choice cannot hold a list, whose repeated items would also make `criteriaOf` throw.
  if (card.type === "choice" && !(criteria instanceof Map)) return false;
  const kept = criteriaOf(card);
  return kept !== undefined && writeJson(kept) === writeJson(criteria);
}

// Gives a card that comes back from JSON the parts of its `earlier` self that JSON did not show.
function withHiddenParts(card, earlier) {
  if (!earlier || card.type === "choice") return card;
  const threshold = card.type === "box" ? earlier.threshold : card.threshold;
  if (card.type !== "score") return { ...card, threshold, options: earlier.options };
  if (writeJson(criteriaOf({ ...earlier, type: "score" })) === writeJson(criteriaOf(card))) {
    return { ...card, options: earlier.options };
  }
  const options = card.options.map(({ name }) => {
    const namesake = earlier.options.find((option) => option.name === name);
    return newOption(name, namesake?.description);
  });
  return { ...card, options };
}

// Returns the changes to a draft that open the JSON editor.
export function switchedToJson({ cards }) {
  return { isJson: true, json: writeJson(questionsFromCards(cards), "  ") };
}

// Returns the changes to a draft that open the form.
export function switchedToForm({ json, cards: earlierCards }) {
  const questions = questionsFromJson(json);
  // The cards whose ids are gone pair up with the new ids, in order, as those were likely renamed.
  const renamedCards = earlierCards.filter(({ id }) => !questions.has(id));
  const cards = [...questions].map(([id, question]) => {
    const card = cardOf([id, question]);
    if (!card) throw new Error(`The form cannot hold all of question "${id}", so it stays JSON.`);
    const earlier = earlierCards.find((other) => other.id === id) ?? renamedCards.shift();
    return withHiddenParts(card, earlier);
  });
  return { isJson: false, cards };
}

// Returns the fields of a draft that hold `questions`: in the form if they fit, or else as JSON.
export function editorFor(questions) {
  const cards = [...questions].map(cardOf);
  const isJson = cards.includes(undefined);
  return { isJson, cards: isJson ? [] : cards, json: writeJson(questions, "  ") };
}

export const sampleQuestions = () => editorFor(parseJson(SAMPLE_QUESTIONS));
