// Shows a card for each question's answer, with a column for each side. A side is one of the two
// model and attention mode pairs, A and B, that the page can compare; see `querySide` in main.js.

import { button, byId, element } from "./dom.js";
import { displayText } from "./json.js";
import { markedLabel, setMark } from "./marks.js";
import { probabilities } from "./tempering.js";

const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const row = (...cells) => element("div", { className: "row" }, ...cells);
const span = (className, ...children) => element("span", { className }, ...children);

// Returns an option's label in a file of rows. A bare number would be ambiguous for a score whose
// levels are themselves numbers, such as ratings.
function labelOf(type, key) {
  if (type === "score") return { index: Number(key) };
  return type === "noul" ? key === "true" : key;
}

// Creates a radio button that marks `label` as the right answer to the question `id`.
function markButton(request, id, label, text) {
  const radio = element("input", {
    type: "radio",
    name: `mark ${id}`,
    checked: JSON.stringify(markedLabel(request, id)) === JSON.stringify(label),
    onchange: () => setMark(request, id, label),
    ariaLabel: `${text} is right`,
  });
  return element("label", { title: "Mark as the right answer" }, radio, text);
}

// Returns the text that stands for an option of an answer.
function optionText({ type, legend }, key) {
  if (type === "noul") return key === "true" ? "yes" : "no";
  return legend?.[key] ?? key;
}

// Creates one side's column: the likeliest option, and an empty bar for each option.
function barColumn(side, sideIndex, optionKeys) {
  const barCell = () =>
    span(`share side-${sideIndex}`, span("track", span("bar")), span("percent"));
  return { side, verdict: span(`verdict side-${sideIndex}`), cells: optionKeys.map(barCell) };
}

// Builds the rows of a choice, yes/no or score answer. `update(overrides)` draws the probabilities.
function probabilityView(request, id, sides) {
  const answer = sides[0].response.answers[id];
  const optionKeys = [...probabilities(sides[0], id, {}).keys()];
  const columns = sides.map((side, index) => barColumn(side, index, optionKeys));

  function update(overrides) {
    for (const { side, verdict, cells } of columns) {
      const probabilityByKey = probabilities(side, id, overrides);
      const values = optionKeys.map((key) => probabilityByKey.get(key));
      for (const [index, probability] of values.entries()) {
        cells[index].querySelector(".percent").textContent = percent(probability);
        cells[index].querySelector(".bar").style.width = percent(probability);
      }
      const likeliestKey = optionKeys[values.indexOf(Math.max(...values))];
      let text = `${optionText(answer, likeliestKey)}`;
      if (answer.type === "score") {
        const meanLevel = values.reduce((sum, probability, level) => sum + probability * level, 0);
        text += ` (score ${meanLevel.toFixed(2)})`;
      }
      verdict.textContent = text;
    }
  }

  const verdicts = columns.map(({ verdict }) => verdict);
  const optionRows = optionKeys.map((key, index) => {
    const label = labelOf(answer.type, key);
    const bars = columns.map(({ cells }) => cells[index]);
    return row(markButton(request, id, label, optionText(answer, key)), bars);
  });
  return { rows: [row(span("aside", "Mark the right one"), verdicts), ...optionRows], update };
}

// Lists the image data URLs that occur anywhere in a JSON value.
function embeddedImages(value) {
  if (value instanceof Map || Array.isArray(value)) {
    return [...value.values()].flatMap(embeddedImages);
  }
  return /^data:image\//.test(value) ? [value] : [];
}

// Finds the image that a box question asks about, by the server's rules. The instructions may name
// a key of the record in backticks, or a placeholder such as "[image 2]". The default is the first.
function imageForBox({ state, images = [] }, instructions) {
  const allImages = [...images, ...embeddedImages(state)];
  const placeholder = (index) => `[image ${index + 1}]`;
  const keysInBackticks = instructions.split("`").filter((_, index) => index % 2 === 1);
  for (const key of keysInBackticks) {
    const value = state.get?.(key);
    const named = allImages.find((image, index) => value === image || value === placeholder(index));
    if (named) return named;
  }
  return allImages.find((_, index) => instructions.includes(placeholder(index))) ?? allImages[0];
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

// Builds the rows of a box answer. No slider affects a box, so `update` does nothing.
function boxView(request, id, sides, instructions) {
  const answers = sides.map((side) => side.response.answers[id]);
  const rows = [];
  const src = imageForBox(request, instructions);
  if (src) {
    const image = element("img", { src, alt: "The image, with the boxes found" });
    const outlines = answers.map(({ found, box }, index) => found && boxOutline(box, index));
    rows.push(element("div", { className: "picture" }, image, outlines));
  }
  for (const [index, { found, box, confidence, present }] of answers.entries()) {
    const name = sides.length > 1 ? `box ${"AB"[index]}` : "this box";
    const mark = found ? markButton(request, id, box, name) : element("span");
    const outcome = found ? `confidence ${percent(confidence)}` : "no box";
    rows.push(row(mark, span(`verdict side-${index}`, `${outcome}, present ${percent(present)}`)));
  }
  rows.push(row(markButton(request, id, false, "absent")));
  return { rows, update: () => {} };
}

function titledBlock(title, text) {
  return [element("p", { className: "aside" }, title), element("pre", { tabIndex: 0 }, text)];
}

// Shows one prompt with its tokens, and then its label logits or the tokens generated from it.
function debugBlocks(sideName, entry) {
  const inputBlocks = [
    ...titledBlock(`${sideName}: prompt`, entry.prompt),
    ...titledBlock(`${entry.token_ids.length} tokens`, entry.token_ids.join(" ")),
  ];
  if (!entry.logits) {
    return [...inputBlocks, ...titledBlock("Generated tokens", entry.generated_ids.join(" "))];
  }
  const lines = entry.logits.map((logit, index) =>
    [logit.toFixed(4), entry.label_ids[index], entry.label_options[index]].join("\t"),
  );
  return [...inputBlocks, ...titledBlock("Logit, token and option", lines.join("\n"))];
}

function debugDetails(id, sides) {
  const blocks = sides.flatMap(({ response, name }) => {
    const entries = [response.debug_generations?.[id], ...response.debug[id]].filter(Boolean);
    return entries.flatMap((entry) => debugBlocks(name, entry));
  });
  return element("details", {}, element("summary", {}, "Prompt, tokens and logits"), blocks);
}

function answerCard(request, id, sides) {
  const instructions = displayText(request.questions.get(id).get("instructions") ?? "");
  const isBox = sides[0].response.answers[id].type === "box";
  const view = isBox
    ? boxView(request, id, sides, instructions)
    : probabilityView(request, id, sides);
  const card = element("fieldset", { className: "answer", ariaLabel: id });
  const unmark = () => {
    for (const radio of card.querySelectorAll("input")) radio.checked = false;
    setMark(request, id, undefined);
  };
  const heading = element(
    "div",
    { className: "heading" },
    element("h3", {}, id, " ", span("aside", instructions)),
    button("Unmark", unmark, { className: "quiet aside unmark" }),
  );
  card.append(heading, ...view.rows, debugDetails(id, sides));
  return { card, update: view.update };
}

// Shows the cards, and returns a function that draws their bars for the given slider overrides.
export function showAnswers(request, sides) {
  const cards = [...request.questions.keys()].map((id) => answerCard(request, id, sides));
  const sideNames = sides.map(({ name }, index) =>
    element("b", { className: `side-name side-${index}` }, name),
  );
  const header = sides.length > 1 ? row(element("span"), sideNames) : "";
  byId("answers").replaceChildren(header, ...cards.map(({ card }) => card));
  return (overrides) => {
    for (const { update } of cards) update(overrides);
  };
}
