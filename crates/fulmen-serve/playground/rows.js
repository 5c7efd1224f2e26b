// Lists the user's marks as labelled rows, and downloads those as JSON Lines.

import { byId, element, removeButton, span } from "./dom.js";
import { attempt } from "./errors.js";
import { displayText, parseJson, writeJson } from "./json.js";
import { allMarks, recordText, removeMarks, syncMarks } from "./marks.js";
import { onRedraw } from "./state.js";

// The address of the latest download, whose file the browser keeps until it is revoked.
let downloadUrl;

// Groups the marks into rows, oldest first. A record has one row, or several if the user gave one
// id to different questions.
function currentRows() {
  const marks = [...allMarks().values()].sort((first, second) => first.markedAt - second.markedAt);
  const rowsByRecord = new Map();
  for (const mark of marks) {
    const rows = rowsByRecord.get(mark.recordId) ?? [];
    rowsByRecord.set(mark.recordId, rows);
    const row = rows.find((others) => others.every(({ id }) => id !== mark.id));
    if (row) row.push(mark);
    else rows.push([mark]);
  }
  return [...rowsByRecord.values()].flat();
}

async function rowLine(marks) {
  const row = parseJson(await recordText(marks[0]));
  row.set("questions", new Map(marks.map(({ id, question }) => [id, parseJson(question)])));
  row.set("labels", new Map(marks.map(({ id, label }) => [id, parseJson(label)])));
  return `${writeJson(row)}\n`;
}

async function download() {
  await syncMarks();
  const lines = await Promise.all(currentRows().map(rowLine));
  if (downloadUrl) URL.revokeObjectURL(downloadUrl);
  downloadUrl = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  element("a", { href: downloadUrl, download: "marked.jsonl" }).click();
}

function labelText(mark) {
  const question = parseJson(mark.question);
  const type = question.get("type");
  const label = JSON.parse(mark.label);
  if (type === "noul") return label ? "yes" : "no";
  if (type === "box") return label ? "a box" : "absent";
  return type === "score" ? displayText(question.get("criteria")[label.index]) : label;
}

function rowItem(marks) {
  const excerpt = marks[0].excerpt.trim() || "(no text)";
  const labels = marks.map((mark) => `${mark.id}: ${labelText(mark)}`);
  return element(
    "li",
    {},
    span("excerpt", excerpt),
    span("aside labels", labels.join(", ")),
    removeButton(`Remove the row ${excerpt}`, () => attempt("marks", () => removeMarks(marks))),
  );
}

const countText = (count) => `${count} marked ${count === 1 ? "row" : "rows"}`;

function showRows() {
  const rows = currentRows();
  byId("download").disabled = rows.length === 0;
  byId("download").textContent = `Download ${countText(rows.length)}`;
  byId("remove-marks").hidden = rows.length === 0;
  byId("marked-rows").replaceChildren(...rows.reverse().map(rowItem));
}

async function removeAll() {
  const rows = currentRows();
  if (confirm(`Remove ${countText(rows.length)} for good?`)) await removeMarks(rows.flat());
}

export function initRows() {
  onRedraw(showRows, () => [allMarks()]);
  byId("download").onclick = () => attempt("marks", download);
  byId("remove-marks").onclick = () => attempt("marks", removeAll);
}
