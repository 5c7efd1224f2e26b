// Saves this tab's draft after each edit, and restores it.
//
// A new tab continues the latest draft, so two tabs can show the same one. Each save gives the
// stored draft a new revision. A tab that finds a revision other than its own saves its draft under
// a new id, and so no tab ever replaces what another one shows.

import { clearLastingError, showError } from "./errors.js";
import { haveSameItems, redraw, state } from "./state.js";
import { read, resultOf, storageProblem, write } from "./storage.js";

// The key under which `sessionStorage`, which belongs to one tab, has the id of that tab's draft.
const TAB_KEY = "fulmen-draft";
const TITLE_LENGTH = 100;

// The stored copy of this tab's draft, as `{ id, revision, images }`, if there is one.
let stored;
// The run of `saveUntilDone` that is in progress, if there is one.
let saving;
let needsSaving = false;
let hasFailed = false;

export const draftId = () => stored?.id;

// Returns "saving", "failed", "saved", or "new" for a draft that nobody has edited.
export function saveStatus() {
  if (hasFailed) return "failed";
  if (saving) return "saving";
  return stored ? "saved" : "new";
}

const randomId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

function setStored(copy) {
  stored = copy;
  sessionStorage.setItem(TAB_KEY, copy.id);
}

// Returns `{ id, revision, editedAt, title }` for each stored draft, with the latest first.
export async function draftSummaries() {
  const summaries = await read((stores) => resultOf(stores.draftSummaries.getAll()));
  return summaries.sort((first, second) => second.editedAt - first.editedAt);
}

async function writeDraft({ images, ...texts }) {
  const copy = await write("drafts", async (stores) => {
    const found = stored && (await resultOf(stores.draftSummaries.get(stored.id)));
    const isOurs = found !== undefined && found.revision === stored.revision;
    const id = isOurs ? stored.id : randomId();
    const revision = randomId();
    const title = texts.record.slice(0, TITLE_LENGTH);
    stores.draftSummaries.put({ id, revision, editedAt: texts.editedAt, title }, id);
    stores.draftTexts.put(texts, id);
    // Images are large, and most edits leave them alone.
    if (!isOurs || images !== stored.images) stores.draftImages.put(images, id);
    return { id, revision, images };
  });
  setStored(copy);
}

// Saves as much of the draft as fits, and throws if that is not all of it.
async function saveOnce(draft) {
  try {
    await writeDraft(draft);
  } catch (error) {
    const images = draft.images.map((image) => (stored?.images.includes(image) ? image : null));
    const dropsImages = !haveSameItems(images, draft.images);
    const lostPart = await writeDraft({ ...draft, images }).then(
      () => (dropsImages ? "the new images" : undefined),
      () => "your latest edits",
    );
    if (lostPart) throw new Error(`A reload would lose ${lostPart}: ${storageProblem(error)}.`);
  }
}

async function saveUntilDone() {
  while (needsSaving) {
    needsSaving = false;
    try {
      await saveOnce(state.draft);
      hasFailed = false;
      clearLastingError("saving");
    } catch (error) {
      hasFailed = true;
      showError(error, "saving");
    }
  }
  saving = undefined;
  redraw();
}

export function saveDraft() {
  needsSaving = true;
  saving ??= saveUntilDone();
  return saving;
}

// Saves the draft again if another tab has changed or removed its copy.
export function keepDraftSaved(summaries) {
  const isStored = ({ id, revision }) => id === stored.id && revision === stored.revision;
  if (stored && !saving && !summaries.some(isStored)) saveDraft();
}

// Waits until the draft is saved. If it cannot be, asks whether the user wants to give it up.
async function mayLeaveDraft() {
  await saving;
  return !hasFailed || confirm("This draft is not saved in full. Leave it all the same?");
}

// Continues with `draft`, and keeps the present draft among the stored ones.
export async function startDraft(draft) {
  if (!(await mayLeaveDraft())) return;
  stored = undefined;
  state.draft = draft;
  saveDraft();
  redraw();
}

// Continues with the stored draft `id`.
export async function openDraft(id) {
  const found = await read(async (stores) => ({
    summary: await resultOf(stores.draftSummaries.get(id)),
    texts: await resultOf(stores.draftTexts.get(id)),
    images: await resultOf(stores.draftImages.get(id)),
  }));
  if (!found.summary) throw new Error("Another tab has removed that draft.");
  if (!(await mayLeaveDraft())) return;
  setStored({ id, revision: found.summary.revision, images: found.images });
  state.draft = { ...found.texts, images: found.images };
  hasFailed = false;
  clearLastingError("saving");
}

// Opens the draft that this tab had before, or else the latest one, if there is any.
export async function restoreDraft() {
  const summaries = await draftSummaries();
  const ownId = sessionStorage.getItem(TAB_KEY);
  const summary = summaries.find(({ id }) => id === ownId) ?? summaries[0];
  if (summary) await openDraft(summary.id);
}

export function removeDraft(id) {
  return write("drafts", async (stores) => {
    stores.draftSummaries.delete(id);
    stores.draftTexts.delete(id);
    stores.draftImages.delete(id);
  });
}
