// The questions, as a form or as JSON.

import { button, byId, element, select } from "./dom.js";
import { parse, write } from "./json.js";

const TYPES = [["choice", "Choice"], ["noul", "Yes/no"], ["score", "Score"], ["box", "Box"]];

// Each option is a name and a description. A score's levels have names only.
let drafts = [
  { id: "team", type: "choice", instructions: "Which team should handle this?", options: [["billing", "payments"], ["shipping", "deliveries"], ["product", "item quality"]] },
  { id: "refund", type: "noul", instructions: "Does the customer ask for money back?", options: [] },
  { id: "mood", type: "score", instructions: "What is the customer's mood?", options: [["upset", ""], ["neutral", ""], ["pleased", ""]] },
];

function distinct(pairs, what) {
  const repeated = pairs.find(([name], at) => pairs.findIndex(([other]) => other === name) < at);
  if (repeated) throw new Error(`Two ${what} are called "${repeated[0]}"; rename one.`);
  return new Map(pairs);
}

function toQuestion({ id, type, instructions, options }) {
  const question = new Map([["type", type], ["instructions", instructions]]);
  const filled = options.filter(([name, description]) => name || (description && type === "choice"));
  if (type === "score") question.set("criteria", filled.map(([name]) => name));
  if (type === "choice") question.set("criteria", distinct(filled.map(([name, description]) => [name, description || null]), `options of ${id}`));
  return question;
}

// It fails if the form would lose anything of the question.
function toDraft([id, question]) {
  const fields = question instanceof Map ? question : new Map([[id, question]]);
  const { type = "choice", instructions = "", criteria = [], ...others } = Object.fromEntries(fields);
  const options = criteria instanceof Map ? [...criteria].map(([name, text]) => [name, text ?? ""]) : [criteria].flat().map((level) => [level, ""]);
  const draft = { id, type, instructions, options };
  const isText = [instructions, ...options.flat()].every((text) => typeof text === "string" && !/[\r\n]/.test(text));
  const isKept = isText && (!fields.has("criteria") || write(toQuestion(draft).get("criteria") ?? null) === write(criteria));
  if (isKept && !Object.keys(others).length && TYPES.some(([known]) => known === type)) return draft;
  throw new Error(`The form cannot hold all of question "${id}", so it stays JSON.`);
}

const fromForm = () => distinct(drafts.map((draft) => [draft.id, toQuestion(draft)]), "questions");

function fromJson() {
  let parsed;
  try {
    parsed = parse(byId("question-json").value);
  } catch (error) {
    throw new Error(`The questions are not JSON: ${error.message}`);
  }
  if (parsed instanceof Map) return parsed;
  throw new Error("The questions must be an object, by id.");
}

export const questions = () => (byId("as-json").checked ? fromJson() : fromForm());

function field(owner, key, name, className = "") {
  const oninput = ({ target }) => (owner[key] = target.value);
  return element("input", { type: "text", value: owner[key], ariaLabel: name, placeholder: name, className, oninput });
}

const line = (...children) => element("div", { className: "line" }, ...children);
const remover = (ariaLabel, remove) => button("×", remove, { className: "quiet", ariaLabel });

function card(draft, at) {
  // The card is built anew, so the focus is put back on the last match.
  const change = (action, focused) => () => {
    action();
    showForm();
    ([...(byId("questions").children[at]?.querySelectorAll(focused) ?? [])].pop() ?? byId("add-question")).focus();
  };
  const [isChoice, hasOptions] = [draft.type === "choice", ["choice", "score"].includes(draft.type)];
  const type = select("Type", TYPES, draft.type);
  type.onchange = change(() => (draft.type = type.value), "select");
  const option = (own, place) =>
    line(
      field(own, 0, isChoice ? "Option" : `Level ${place}`, "short"),
      isChoice && field(own, 1, "Description"),
      remover(`Remove option ${place + 1}`, change(() => draft.options.splice(place, 1), "button")),
    );
  const add = change(() => draft.options.push(["", ""]), ".short");
  return element(
    "fieldset",
    { className: "question", ariaLabel: `Question ${at + 1}` },
    line(field(draft, "id", "Id"), type, remover(`Remove question ${at + 1}`, change(() => drafts.splice(at, 1), "select"))),
    field(draft, "instructions", draft.type === "box" ? "What to find" : "Instructions"),
    hasOptions && draft.options.map(option),
    hasOptions && button(isChoice ? "+ option" : "+ level", add, { className: "quiet" }),
  );
}

function showForm() {
  byId("questions").replaceChildren(...drafts.map(card));
}

export function startQuestions(guard) {
  showForm();
  byId("add-question").onclick = () => {
    let number = drafts.length + 1;
    while (drafts.some(({ id }) => id === `q${number}`)) number += 1;
    drafts.push({ id: `q${number}`, type: "noul", instructions: "", options: [["", ""], ["", ""]] });
    showForm();
    byId("questions").lastChild.querySelector("input").focus();
  };
  byId("as-json").onchange = guard(({ target }) => {
    const asJson = target.checked;
    // It stays as it was if the questions cannot be carried over.
    target.checked = !asJson;
    if (asJson) byId("question-json").value = write(fromForm(), "  ");
    else drafts = [...fromJson()].map(toDraft);
    [target.checked, byId("question-form").hidden, byId("question-json").hidden] = [asJson, asJson, !asJson];
    showForm();
  });
}
