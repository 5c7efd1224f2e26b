// The controls for drafts: whether this one is saved, a new one, and the list of the others.

import { sampleQuestions } from "./cards.js";
import { button, byId, element, removeButton, setText, span } from "./dom.js";
import { attempt } from "./errors.js";
import { followOwnQuestions } from "./questions.js";
import {
  draftId,
  draftSummaries,
  keepDraftSaved,
  openDraft,
  removeDraft,
  saveDraft,
  saveStatus,
  startDraft,
} from "./saving.js";
import { newDraft, onEdit, onRedraw, redraw } from "./state.js";
import { onChangeElsewhere, warnBeforeLeaving } from "./storage.js";

const STATUS_TEXTS = {
  new: "",
  saving: "Saving…",
  saved: "Saved in this browser",
  failed: "Not saved",
};
const TIME_FORMAT = { dateStyle: "short", timeStyle: "short" };

function draftItem({ id, title, editedAt }) {
  const open = async () => {
    await openDraft(id);
    redraw();
    byId("record").focus();
  };
  const remove = async () => {
    if (!confirm("Remove this draft for good?")) return;
    await removeDraft(id);
    // There may be room now.
    if (saveStatus() === "failed") saveDraft();
    await showOtherDrafts();
  };
  const name = title.trim() || "(no text)";
  return element(
    "li",
    {},
    button(name, () => attempt("drafts", open), { className: "quiet excerpt" }),
    span("aside", new Date(editedAt).toLocaleString([], TIME_FORMAT)),
    removeButton(`Remove the draft ${name}`, () => attempt("drafts", remove)),
  );
}

// Lists the stored drafts except this tab's, and returns the summaries of all.
async function showOtherDrafts() {
  // If the storage cannot be read, saving fails too, and reports the cause.
  const summaries = await draftSummaries().catch(() => []);
  const others = summaries.filter(({ id }) => id !== draftId());
  byId("other-drafts").hidden = others.length === 0;
  byId("draft-count").textContent = `Other drafts (${others.length})`;
  byId("drafts").replaceChildren(...others.map(draftItem));
  return summaries;
}

async function startNewDraft() {
  await startDraft(newDraft(sampleQuestions()));
  followOwnQuestions();
  redraw();
}

export function initDrafts() {
  onEdit(saveDraft);
  onRedraw(() => setText(byId("saved"), STATUS_TEXTS[saveStatus()]));
  onRedraw(showOtherDrafts, () => [draftId()]);
  onChangeElsewhere("drafts", async () => keepDraftSaved(await showOtherDrafts()));
  warnBeforeLeaving(() => ["saving", "failed"].includes(saveStatus()));
  byId("new-draft").onclick = () => attempt("drafts", startNewDraft);
}
