// Shows a card for each question's answer, with a column for each side of `state.result`.

import { areAnswersOld } from "./asking.js";
import { debugDetails } from "./debug.js";
import { button, byId, element, span } from "./dom.js";
import { attempt, errorPlace } from "./errors.js";
import { placeholder, referredImages } from "./images.js";
import { displayText, writeJson } from "./json.js";
import { markedLabel, setMark } from "./marks.js";
import { onRedraw, state } from "./state.js";

// The cards on display, as `{ id, view }`.
let shownCards = [];

const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const shortNumber = (number) => Number(number.toPrecision(3));
const row = (...cells) => element("div", { className: "row" }, ...cells);

// Lists an answer's options, each with its `text`, its `label` in a file of rows, and its
// `probability`. The order is the question's, since JavaScript sorts an object's keys such as "2".
function optionsOf(question, answer) {
  if (answer.type === "noul") {
    return [
      { text: "yes", label: true, probability: answer.noul },
      { text: "no", label: false, probability: 1 - answer.noul },
    ];
  }
  if (answer.type === "choice") {
    const keys = [...question.get("criteria").keys()];
    return keys.map((key) => ({ text: key, label: key, probability: answer.probabilities[key] }));
  }
  // A bare number would be an ambiguous label for a score whose levels are numbers, as ratings are.
  return Object.entries(answer.legend).map(([index, text]) => ({
    text,
    label: { index: Number(index) },
    probability: answer.probabilities[index],
  }));
}

function verdictText(question, answer) {
  if (answer.type === "choice") return answer.choice;
  if (answer.type === "noul") return (answer.decision ?? answer.noul >= 0.5) ? "yes" : "no";
  const likeliest = optionsOf(question, answer).reduce((best, option) =>
    option.probability > best.probability ? option : best,
  );
  return `${likeliest.text} (score ${answer.score.toFixed(2)})`;
}

// Describes the values that the calibration has for this very question.
function fitText(answer, { temperature, biases = {} }) {
  const nameOf = (key) => {
    if (answer.type === "noul") return key === "true" ? "yes" : "no";
    return answer.type === "score" ? answer.legend[key] : key;
  };
  const signed = (bias) => `${bias > 0 ? "+" : ""}${shortNumber(bias)}`;
  const biasTexts = Object.entries(biases).map(([key, bias]) => `${nameOf(key)} ${signed(bias)}`);
  const text = `Fit by question: temperature ${shortNumber(temperature)}`;
  return biasTexts.length > 0 ? `${text}; biases ${biasTexts.join(", ")}` : text;
}

// Creates one side's verdict, with what the server says about acting on it.
function verdictCell(id, question, { response }, sideIndex) {
  const answer = response.answers[id];
  const { threshold, decision, automate } = answer;
  const [firstRead] = response.debug[id];
  const badge = (isTrue, text) => span(isTrue ? "badge true" : "badge", text);
  const hasThreshold = question.has("threshold") || question.has("noul_threshold");
  const parts = [span("verdict", verdictText(question, answer))];
  if (decision !== undefined) {
    parts.push(badge(decision, `decision: ${decision} at threshold ${threshold}`));
  } else if (hasThreshold) {
    parts.push(span("note warning", "The threshold was ignored; give a number from 0 to 1."));
  }
  if (automate !== undefined) parts.push(badge(automate, `automate: ${automate}`));
  if (firstRead.fit_by_question) parts.push(span("note aside", fitText(answer, firstRead)));
  return span(`outcome side-${sideIndex}`, parts);
}

function barCell(probability, sideIndex) {
  const bar = span("bar");
  bar.style.width = percent(probability);
  return span(`share side-${sideIndex}`, span("track", bar), span("percent", percent(probability)));
}

// Marks `label` as the right answer to the question `id`, of the record that was asked about.
function mark(id, label) {
  attempt(`answer ${id}`, () => setMark(state.result.request, id, label));
}

function markButton(id, label, text) {
  const radio = element("input", {
    type: "radio",
    name: `mark ${id}`,
    value: writeJson(label),
    onchange: () => mark(id, label),
    ariaLabel: `${text} is right`,
  });
  return element("label", { title: "Mark as the right answer" }, radio, text);
}

// Builds the rows of a choice, yes/no or score answer.
function probabilityRows(id, question, sides) {
  const verdicts = sides.map((side, index) => verdictCell(id, question, side, index));
  const columns = sides.map(({ response }) => optionsOf(question, response.answers[id]));
  const optionRows = columns[0].map(({ text, label }, optionIndex) => {
    const bars = columns.map((options, index) => barCell(options[optionIndex].probability, index));
    return row(markButton(id, label, text), bars);
  });
  return [row(span("aside", "Mark the right one"), verdicts), ...optionRows];
}

// Creates the outline of a box, whose edges are fractions of the image's width and height.
function boxOutline({ left, top, right, bottom }, sideIndex) {
  const outline = span(`box side-${sideIndex}`);
  outline.style.left = percent(left);
  outline.style.top = percent(top);
  outline.style.width = percent(right - left);
  outline.style.height = percent(bottom - top);
  return outline;
}

// Builds the rows of a box answer. The picture is the server's own copy of what the model saw,
// because a browser may number, turn or animate the request's images in another way.
function boxRows(id, sides) {
  const answers = sides.map(({ response }) => response.answers[id]);
  const { debug_generations, debug_images } = sides[0].response;
  const imageName = debug_generations[id].image;
  const image = element("img", { src: debug_images[imageName], alt: `${imageName}, with the box` });
  const outlines = answers.map(({ found, box }, index) => found && boxOutline(box, index));
  const rows = [
    element("div", { className: "picture" }, image, outlines),
    element("p", { className: "aside" }, `${imageName}, as the model saw it`),
  ];
  for (const [index, { found, box, confidence, present }] of answers.entries()) {
    const name = sides.length > 1 ? `box ${sides[index].letter}` : "this box";
    const markCell = found ? markButton(id, box, name) : element("span");
    const outcome = found ? `confidence ${percent(confidence)}` : "no box";
    const verdict = span(`verdict side-${index}`, `${outcome}, present ${percent(present)}`);
    rows.push(row(markCell, verdict));
  }
  rows.push(row(markButton(id, false, "absent")));
  return rows;
}

// The server accepts a placeholder that stands for no image, and a box then takes the first image.
function missingImageWarning(instructions, { usage }) {
  const missing = referredImages(instructions).find((index) => index >= (usage.images ?? 0));
  if (missing === undefined) return undefined;
  return element("p", { className: "warning" }, `This request has no ${placeholder(missing)}.`);
}

function answerCard(id, question, sides) {
  const { response } = sides[0];
  const instructions = displayText(question.get("instructions") ?? "");
  const isBox = response.answers[id].type === "box";
  const heading = element(
    "div",
    { className: "heading" },
    element("h3", {}, id, " ", span("aside", instructions)),
    button("Unmark", () => mark(id, undefined), { className: "quiet aside unmark" }),
  );
  const view = element(
    "fieldset",
    { className: "answer", ariaLabel: id },
    heading,
    missingImageWarning(instructions, response),
    isBox ? boxRows(id, sides) : probabilityRows(id, question, sides),
    errorPlace(`answer ${id}`),
    debugDetails(id, sides),
  );
  return { id, view };
}

function showCards() {
  if (!state.result) return;
  const { request, sides } = state.result;
  const isComparing = sides.length > 1;
  const sideNames = sides.map(({ name }, index) =>
    element("b", { className: `side-name side-${index}` }, name),
  );
  shownCards = [...request.questions].map(([id, question]) => answerCard(id, question, sides));
  const header = isComparing ? row(element("span"), sideNames) : "";
  byId("answers").replaceChildren(header, ...shownCards.map(({ view }) => view));
  byId("answers").classList.toggle("comparing", isComparing);
}

// Old answers take no marks, because the user would mean the record that is now in the form.
function showMarks() {
  const isOld = areAnswersOld();
  byId("answers").classList.toggle("old", isOld);
  for (const { id, view } of shownCards) {
    view.disabled = isOld;
    const label = markedLabel(state.result.request, id);
    for (const radio of view.querySelectorAll("input")) radio.checked = radio.value === label;
  }
}

export function initAnswers() {
  onRedraw(showCards, () => [state.result]);
  onRedraw(showMarks);
}
