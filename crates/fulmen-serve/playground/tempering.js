// Repeats the server's arithmetic from logits to probabilities, so that moving a slider needs no
// request. A "read" is one prompt's label logits, from the `debug` field of a response. A "noul"
// is a yes/no question.

// Returns a Map from option key to probability for one read. An option with several label tokens
// gets the sum of their probabilities. That sum is raised to at least `minProbability` before the
// temperature is applied.
function softmax(read, temperature, minProbability) {
  const maxLogit = Math.max(...read.logits);
  const weights = new Map();
  const totalWeight = () => [...weights.values()].reduce((sum, weight) => sum + weight, 0);
  for (const [index, key] of read.label_options.entries()) {
    weights.set(key, (weights.get(key) ?? 0) + Math.exp(read.logits[index] - maxLogit));
  }
  const minWeight = minProbability * totalWeight();
  for (const [key, weight] of weights) {
    weights.set(key, Math.max(weight, minWeight) ** (1 / temperature));
  }
  const total = totalWeight();
  return new Map([...weights].map(([key, weight]) => [key, weight / total]));
}

// Names the temperature that a question uses: "image" if the request has images, and otherwise
// the question's type.
export function temperatureKey(response, id) {
  return response.usage.images ? "image" : response.answers[id].type;
}

// Returns a Map from option key to probability for the question `id`. `overrides` holds the slider
// values that the user has set: temperatures under their `temperatureKey`, and `floor`.
export function probabilities(side, id, overrides) {
  const { response } = side;
  const answer = response.answers[id];
  const temperature = overrides[temperatureKey(response, id)];
  const [merged, ...laterReads] = response.debug[id].map((read) =>
    softmax(read, temperature ?? read.temperature, side.minProbability),
  );

  // A read with the options in another order is averaged in equally. The re-read of an unsure
  // answer follows those reads, and is mixed in with the weight that the server reports.
  const reread = response.effort_used.reread;
  const rereadIndex = reread?.questions.includes(id) ? (answer.orders ?? 1) - 1 : -1;
  for (const [index, read] of laterReads.entries()) {
    const earlierWeight = index === rereadIndex ? reread.first_weight : 0.5;
    for (const [key, probability] of merged) {
      merged.set(key, earlierWeight * probability + (1 - earlierWeight) * read.get(key));
    }
  }
  if (answer.type !== "noul") return merged;

  // The floor is the lowest probability that the likelier of yes and no may have.
  const yes = merged.get("true");
  const floor = overrides.floor ?? side.noulFloor;
  const flooredYes = yes >= 0.5 ? Math.max(yes, floor) : Math.min(yes, 1 - floor);
  return new Map([
    ["true", flooredYes],
    ["false", 1 - flooredYes],
  ]);
}

// Converts slider overrides to the `kwargs` of a request. Returns undefined if there are none.
export function asKwargs({ floor, ...temperatures }) {
  const hasTemperatures = Object.keys(temperatures).length > 0;
  if (!hasTemperatures && floor === undefined) return undefined;
  return { temperature: hasTemperatures ? temperatures : undefined, noul_floor: floor };
}
