// Keeps the answers that the user has marked as right. All tabs share them, and each mark is stored
// by itself, so that one tab's marks never replace another's.
//
// A mark is `{ key, recordId, excerpt, markedAt, id, question, label }`, in which the question and
// the label are JSON text. A record can be large, so it is stored once, apart from its marks.

import { clearLastingError, showError } from "./errors.js";
import { displayText, writeJson } from "./json.js";
import { redraw } from "./state.js";
import {
  onChangeElsewhere,
  read,
  resultOf,
  storageProblem,
  warnBeforeLeaving,
  write,
} from "./storage.js";

const EXCERPT_LENGTH = 100;
// Odd multipliers, one for each 32 bits of a digest.
const DIGEST_MULTIPLIERS = [0x9e3779b1, 0x85ebca77, 0xc2b2ae3d, 0x27d4eb2f];

// The stored marks, by their keys.
let storedMarks = new Map();
// The changes that are not stored yet, as `{ recordId, record, mark }` by the mark's key. A change
// without a mark removes one.
const changes = new Map();
// `storedMarks` with `changes` applied. Each change gives a new Map.
let currentMarks = new Map();
// The work on the storage, which runs one step at a time so that no old read hides a new write.
let lastStep = Promise.resolve();
// The `{ record, recordId }` of each request, as a digest of images takes a while.
const recordsByRequest = new WeakMap();

export const allMarks = () => currentMarks;

// Returns a 128-bit digest. Browsers offer SHA-256 only to secure origins, which a server on
// another machine is not.
function digest(text) {
  const parts = DIGEST_MULTIPLIERS.map((multiplier) => {
    let hash = text.length;
    for (let index = 0; index < text.length; index += 1) {
      hash = Math.imul(hash ^ text.charCodeAt(index), multiplier);
      hash ^= hash >>> 15;
    }
    return (hash >>> 0).toString(16).padStart(8, "0");
  });
  return parts.join("");
}

function recordOf(request) {
  if (!recordsByRequest.has(request)) {
    const record = writeJson({ state: request.state, images: request.images });
    recordsByRequest.set(request, { record, recordId: digest(record) });
  }
  return recordsByRequest.get(request);
}

// Returns what a question asks, the same from either editor. A threshold does not change its label.
function questionText({ questions }, id) {
  const question = questions.get(id);
  return writeJson({
    type: question.get("type") ?? "choice",
    instructions: question.has("instructions") ? question.get("instructions") : "",
    criteria: question.get("criteria"),
  });
}

function markKey(request, id) {
  return `${recordOf(request).recordId} ${JSON.stringify(id)} ${questionText(request, id)}`;
}

// Returns the JSON text of the label that is marked for the question `id`, or undefined.
export function markedLabel(request, id) {
  return currentMarks.get(markKey(request, id))?.label;
}

function applyChanges() {
  currentMarks = new Map(storedMarks);
  for (const [key, { mark }] of changes) {
    if (mark) currentMarks.set(key, mark);
    else currentMarks.delete(key);
  }
  redraw();
}

function storeChange(key, { recordId, record, mark }) {
  return write("marks", async ({ marks, markedRecords }) => {
    if (mark) {
      marks.put(mark, key);
      const isStored = await resultOf(markedRecords.count(recordId));
      if (!isStored) markedRecords.put(record, recordId);
      return;
    }
    marks.delete(key);
    // The keys of a record's marks start with its id and a space, and "!" follows the space.
    const marksLeft = await resultOf(marks.count(IDBKeyRange.bound(recordId, `${recordId}!`)));
    if (marksLeft === 0) markedRecords.delete(recordId);
  });
}

// Stores the changes, and reads what other tabs have stored. Returns the error of a change that
// could not be stored, which then stays in memory.
async function syncOnce() {
  let failure;
  // Removals come first, as they may make room for the others.
  const removals = [...changes].filter(([, { mark }]) => !mark);
  const additions = [...changes].filter(([, { mark }]) => mark);
  const doneChanges = new Map();
  for (const [key, change] of [...removals, ...additions]) {
    try {
      await storeChange(key, change);
      doneChanges.set(key, change);
    } catch (error) {
      failure = new Error(`A reload would lose your latest marks: ${storageProblem(error)}.`);
    }
  }
  try {
    const marks = await read((stores) => resultOf(stores.marks.getAll()));
    storedMarks = new Map(marks.map((mark) => [mark.key, mark]));
    for (const [key, change] of doneChanges) {
      if (changes.get(key) === change) changes.delete(key);
    }
  } catch (error) {
    failure ??= new Error(`Marks will not outlast this page: ${storageProblem(error)}.`);
  }
  applyChanges();
  if (failure) showError(failure, "saving marks");
  else clearLastingError("saving marks");
  return failure;
}

export function syncMarks() {
  lastStep = lastStep.then(syncOnce, syncOnce);
  return lastStep;
}

// Marks `label` as the right answer to the question `id`. An undefined label removes the mark.
export async function setMark(request, id, label) {
  const key = markKey(request, id);
  const { record, recordId } = recordOf(request);
  const change = { record, recordId };
  if (label !== undefined) {
    change.mark = {
      key,
      recordId,
      excerpt: displayText(request.state).slice(0, EXCERPT_LENGTH),
      markedAt: currentMarks.get(key)?.markedAt ?? Date.now(),
      id,
      question: questionText(request, id),
      label: writeJson(label),
    };
  }
  changes.set(key, change);
  applyChanges();
  const failure = await syncMarks();
  if (failure) throw failure;
}

export function removeMarks(marks) {
  for (const { key, recordId } of marks) changes.set(key, { recordId });
  applyChanges();
  return syncMarks();
}

// Returns the JSON text of a mark's record, which is an object with `state` and any `images`.
export async function recordText({ key, recordId }) {
  const unstored = changes.get(key)?.record;
  const record = unstored ?? (await read((stores) => resultOf(stores.markedRecords.get(recordId))));
  if (!record) throw new Error("Another tab has just removed some marks; try again.");
  return record;
}

export function initMarks() {
  onChangeElsewhere("marks", syncMarks);
  warnBeforeLeaving(() => changes.size > 0);
}
