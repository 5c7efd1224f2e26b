// The server's arithmetic from logits to probabilities, so that a slider needs no request.

// Of one read, by option key. An option may have several tokens.
function softmax(read, temperature, leastShare) {
  const [largest, sums] = [Math.max(...read.logits), new Map()];
  read.label_options.forEach((key, at) => sums.set(key, (sums.get(key) ?? 0) + Math.exp(read.logits[at] - largest)));
  const total = () => [...sums.values()].reduce((sum, own) => sum + own, 0);
  const least = leastShare * total();
  sums.forEach((own, key) => sums.set(key, Math.max(own, least) ** (1 / temperature)));
  return new Map([...sums].map(([key, own]) => [key, own / total()]));
}

// Whose temperature a question has.
export const subject = (response, id) => (response.usage.images ? "image" : response.answers[id].type);

// `moved` has the temperatures by subject, and `floor`, that the user has set.
export function probabilities({ response, floor: servedFloor, leastShare }, id, moved) {
  const [answer, reread] = [response.answers[id], response.effort_used.reread];
  const [merged, ...later] = response.debug[id].map((read) => softmax(read, moved[subject(response, id)] ?? read.temperature, leastShare));
  const rereadAt = reread?.questions.includes(id) ? (answer.orders ?? 1) - 1 : -1;
  later.forEach((read, at) => {
    const kept = at === rereadAt ? reread.first_weight : 0.5;
    merged.forEach((share, key) => merged.set(key, kept * share + (1 - kept) * read.get(key)));
  });
  if (answer.type !== "noul") return merged;
  const [yes, floor] = [merged.get("true"), moved.floor ?? servedFloor];
  const floored = yes >= 0.5 ? Math.max(yes, floor) : Math.min(yes, 1 - floor);
  return new Map([["true", floored], ["false", 1 - floored]]);
}

// The same settings as a request's `kwargs`.
export function asKwargs({ floor, ...temperature }) {
  const hasTemperature = Object.keys(temperature).length > 0;
  return hasTemperature || floor !== undefined ? { temperature: hasTemperature ? temperature : undefined, noul_floor: floor } : undefined;
}
