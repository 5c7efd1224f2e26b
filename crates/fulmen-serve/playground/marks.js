// Keeps the answers that the user has marked as right, and downloads them as labelled JSONL rows.

import { byId, element } from "./dom.js";
import { writeJson } from "./json.js";

// Maps a `recordKey` to a Map from `questionKey` to `{ request, id, label }`.
const marksByRecord = new Map();
let hasUnsavedMarks = false;

const recordKey = ({ state, images }) => writeJson({ state, images });
const questionKey = ({ questions }, id) => writeJson([id, questions.get(id)]);

// Returns the label that the user has marked for the question `id`, or undefined.
export function markedLabel(request, id) {
  return marksByRecord.get(recordKey(request))?.get(questionKey(request, id))?.label;
}

// Returns one row for a record's marks, or several if the user gave one id to different questions.
function rowsOfRecord(marks) {
  const rows = [];
  for (const { request, id, label } of marks.values()) {
    const { state, images, questions } = request;
    let row = rows.find((candidate) => !candidate.questions.has(id));
    if (!row) {
      row = { state, images, questions: new Map(), labels: new Map() };
      rows.push(row);
    }
    row.questions.set(id, questions.get(id));
    row.labels.set(id, label);
  }
  return rows;
}

function labelledRows() {
  return [...marksByRecord.values()].flatMap(rowsOfRecord);
}

function updateDownloadButton() {
  const count = labelledRows().length;
  byId("download").disabled = count === 0;
  byId("download").textContent = `Download ${count} marked ${count === 1 ? "row" : "rows"}`;
}

// Marks `label` as the right answer to the question `id`. An undefined label removes the mark.
export function setMark(request, id, label) {
  const record = recordKey(request);
  const question = questionKey(request, id);
  const marks = marksByRecord.get(record) ?? new Map();
  if (label === undefined) {
    marks.delete(question);
  } else {
    marks.set(question, { request, id, label });
    marksByRecord.set(record, marks);
  }
  hasUnsavedMarks = true;
  updateDownloadButton();
}

function download() {
  const lines = labelledRows().map((row) => `${writeJson(row)}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  element("a", { href, download: "marked.jsonl" }).click();
  hasUnsavedMarks = false;
}

export function initMarks() {
  updateDownloadButton();
  byId("download").onclick = download;
  // The browser asks for confirmation before the user leaves with marks that were not downloaded.
  addEventListener("beforeunload", (event) => {
    if (hasUnsavedMarks && labelledRows().length) event.preventDefault();
  });
}
