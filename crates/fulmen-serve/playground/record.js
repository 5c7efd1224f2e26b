// The input for the record, which is the text or JSON that the questions ask about.

import { byId, setText, setValue } from "./dom.js";
import { PlacedError } from "./errors.js";
import { DuplicateKeyError, parseJson } from "./json.js";
import { currentSides } from "./sides.js";
import { edit, onRedraw, state } from "./state.js";

const startsLikeJson = (text) => /^\s*[[{]/.test(text);

// Returns the parsed record if it is a JSON object or array, and otherwise its text.
export function currentRecord() {
  const text = state.draft.record;
  try {
    return startsLikeJson(text) ? parseJson(text) : text;
  } catch (error) {
    if (error instanceof DuplicateKeyError) throw new PlacedError(error.message, "record");
    return text;
  }
}

function recordKind() {
  try {
    if (typeof currentRecord() !== "string") return "JSON";
  } catch {
    return "JSON, with a repeated key";
  }
  return /^\s*{/.test(state.draft.record) ? "text, as it is not valid JSON" : "text";
}

function showRecord() {
  setValue(byId("record"), state.draft.record);
  setText(byId("record-kind"), recordKind());
}

// Says how a model that was trained on a table got its records.
function showColumns() {
  const columns = currentSides()[0]?.served.columns;
  const text = `This model's records were made from the columns ${JSON.stringify(columns)}.`;
  setText(byId("columns"), columns ? text : "");
}

export function initRecord() {
  onRedraw(showRecord, () => [state.draft.record]);
  onRedraw(showColumns);
  byId("record").oninput = ({ target }) => edit({ record: target.value });
}
