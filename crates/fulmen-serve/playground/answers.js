// A card for each answer, with a column for each side.

import { button, byId, element } from "./dom.js";
import { show } from "./json.js";
import { mark, markOf } from "./marks.js";
import { probabilities } from "./tempering.js";

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const row = (...cells) => element("div", { className: "row" }, ...cells);

function marker(request, id, label, text) {
  const checked = JSON.stringify(markOf(request, id)) === JSON.stringify(label);
  const onchange = () => mark(request, id, label);
  const radio = element("input", { type: "radio", name: `mark ${id}`, checked, onchange, ariaLabel: `${text} is right` });
  return element("label", { title: "Mark as the right answer" }, radio, text);
}

// Its rows, and what fills them in.
function bars(request, id, sides) {
  const { type, legend } = sides[0].response.answers[id];
  const keys = [...probabilities(sides[0], id, {}).keys()];
  const textOf = (key) => (type === "noul" ? { true: "yes", false: "no" }[key] : (legend?.[key] ?? key));
  const labelOf = (key) => (type === "choice" ? key : JSON.parse(key));
  const columns = sides.map((side, at) => ({
    side,
    verdict: element("span", { className: `verdict side-${at}` }),
    cells: keys.map(() => {
      const track = element("span", { className: "track" }, element("span", { className: "bar" }));
      return element("span", { className: `share side-${at}` }, track, element("span", { className: "percent" }));
    }),
  }));
  const fill = (moved) => {
    for (const { side, verdict, cells } of columns) {
      const byKey = probabilities(side, id, moved);
      const shares = keys.map((key) => byKey.get(key));
      shares.forEach((share, at) => (cells[at].querySelector(".bar").style.width = cells[at].lastChild.textContent = percent(share)));
      const mean = shares.reduce((sum, share, level) => sum + share * level, 0);
      verdict.textContent = textOf(keys[shares.indexOf(Math.max(...shares))]) + (type === "score" ? ` (score ${mean.toFixed(2)})` : "");
    }
  };
  const options = keys.map((key, at) => row(marker(request, id, labelOf(key), textOf(key)), columns.map(({ cells }) => cells[at])));
  return [[row(element("span", { className: "aside" }, "Mark the right one"), columns.map(({ verdict }) => verdict)), ...options], fill];
}

// As the server chooses: by a key of the record in backticks, by a placeholder, or else the first.
function imageOf({ state, images = [] }, instructions) {
  const inside = (value) => (value instanceof Map || Array.isArray(value) ? [...value.values()].flatMap(inside) : /^data:image\//.test(value) ? [value] : []);
  const all = [...images, ...inside(state)];
  const placeholder = (at) => `[image ${at + 1}]`;
  const named = instructions.split("`").filter((_, at) => at % 2).map((key) => state.get?.(key));
  const byKey = named.map((value) => all.find((image, at) => value === image || value === placeholder(at))).find(Boolean);
  return byKey ?? all.find((_, at) => instructions.includes(placeholder(at))) ?? all[0];
}

function boxes(request, id, sides, instructions) {
  const answers = sides.map((side) => side.response.answers[id]);
  const frames = answers.map(({ found, box: { left, top, right, bottom } }, at) => {
    const frame = element("span", { className: `box side-${at}` });
    Object.assign(frame.style, { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top) });
    return found && frame;
  });
  const rows = answers.map(({ found, box, confidence, present }, at) => {
    const text = `${found ? `confidence ${percent(confidence)}` : "no box"}, present ${percent(present)}`;
    const name = sides.length > 1 ? `box ${"AB"[at]}` : "this box";
    return row(found ? marker(request, id, box, name) : element("span"), element("span", { className: `verdict side-${at}` }, text));
  });
  const src = imageOf(request, instructions);
  const picture = src && element("div", { className: "picture" }, element("img", { src, alt: "The image, with the boxes found" }), frames);
  return [[picture, ...rows, row(marker(request, id, false, "absent"))], () => {}];
}

function evidence(id, sides) {
  const block = (title, text) => [element("p", { className: "aside" }, title), element("pre", { tabIndex: 0 }, text)];
  const blocks = sides.flatMap(({ response, name }) => {
    const generation = response.debug_generations?.[id];
    return [generation, ...response.debug[id]].filter(Boolean).flatMap((read) => [
      ...block(`${name}: prompt`, read.prompt),
      ...block(`${read.token_ids.length} tokens`, read.token_ids.join(" ")),
      ...(read.logits
        ? block("Logit, token and option", read.logits.map((logit, at) => [logit.toFixed(4), read.label_ids[at], read.label_options[at]].join("\t")).join("\n"))
        : block("Generated tokens", read.generated_ids.join(" "))),
    ]);
  });
  return element("details", {}, element("summary", {}, "Prompt, tokens and logits"), blocks);
}

// Returns what fills the bars in for some moved settings.
export function showAnswers(request, sides) {
  const cards = [...request.questions].map(([id, question]) => {
    const instructions = show(question.get("instructions") ?? "");
    const [rows, fill] = (sides[0].response.answers[id].type === "box" ? boxes : bars)(request, id, sides, instructions);
    const card = element("fieldset", { className: "answer", ariaLabel: id });
    const unmark = () => {
      card.querySelectorAll("input").forEach((radio) => (radio.checked = false));
      mark(request, id, undefined);
    };
    const title = element("h3", {}, id, " ", element("span", { className: "aside" }, instructions));
    const heading = element("div", { className: "heading" }, title, button("Unmark", unmark, { className: "quiet aside unmark" }));
    card.append(heading, ...rows.filter(Boolean), evidence(id, sides));
    return { card, fill };
  });
  const names = sides.map(({ name }, at) => element("b", { className: `side-name side-${at}` }, name));
  byId("answers").replaceChildren(sides.length > 1 ? row(element("span"), names) : "", ...cards.map(({ card }) => card));
  return (moved) => cards.forEach(({ fill }) => fill(moved));
}
