// The answers that the user has marked as right, as labelled rows.

import { byId, element } from "./dom.js";
import { write } from "./json.js";

// By the text of a record and its images, and then by that of a question with its id.
const marked = new Map();
let isSaved = true;

const keys = ({ state, images, questions }, id) => [write({ state, images }), write([id, questions.get(id)])];

export function markOf(request, id) {
  const [record, question] = keys(request, id);
  return marked.get(record)?.get(question)?.label;
}

// A record has one row, and further ones if an id stood for several questions.
function rows() {
  return [...marked.values()].flatMap((marks) => {
    const own = [];
    for (const { request: { state, images, questions }, id, label } of marks.values()) {
      if (own.every((row) => row.questions.has(id))) own.push({ state, images, questions: new Map(), labels: new Map() });
      const row = own.find((row) => !row.questions.has(id));
      row.questions.set(id, questions.get(id));
      row.labels.set(id, label);
    }
    return own;
  });
}

function showCount() {
  const count = rows().length;
  Object.assign(byId("download"), { disabled: !count, textContent: `Download ${count} marked ${count === 1 ? "row" : "rows"}` });
}

// An undefined label takes the mark away.
export function mark(request, id, label) {
  const [record, question] = keys(request, id);
  const marks = marked.get(record) ?? new Map();
  if (label === undefined) marks.delete(question);
  else marked.set(record, marks.set(question, { request, id, label }));
  isSaved = false;
  showCount();
}

export function startMarks() {
  showCount();
  byId("download").onclick = () => {
    const href = URL.createObjectURL(new Blob(rows().map((row) => `${write(row)}\n`), { type: "application/jsonl" }));
    element("a", { href, download: "marked.jsonl" }).click();
    isSaved = true;
  };
  addEventListener("beforeunload", (event) => {
    if (!isSaved && rows().length) event.preventDefault();
  });
}
