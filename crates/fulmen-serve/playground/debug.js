// Shows what the model saw for a question: its prompts, their tokens, and the logits.

import { element } from "./dom.js";

// The ids of the questions whose details are open. They stay open when new answers arrive.
const openIds = new Set();

function titledBlock(title, text) {
  return [element("p", { className: "aside" }, title), element("pre", { tabIndex: 0 }, text)];
}

// Shows one prompt with its tokens, and then its label logits or the tokens generated from it.
function promptBlocks(sideName, entry) {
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

export function debugDetails(id, sides) {
  const blocks = sides.flatMap(({ response, name }) => {
    const generations = response.answers[id].type === "box" ? [response.debug_generations[id]] : [];
    return [...generations, ...response.debug[id]].flatMap((entry) => promptBlocks(name, entry));
  });
  const summary = element("summary", {}, "Prompt, tokens and logits");
  const details = element("details", { open: openIds.has(id) }, summary, blocks);
  details.ontoggle = () => (details.open ? openIds.add(id) : openIds.delete(id));
  return details;
}
