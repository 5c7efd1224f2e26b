// The playground's entry point. state.js holds the state that all the other modules draw from.

import { initAnswers } from "./answers.js";
import { initAsking } from "./asking.js";
import { sampleQuestions } from "./cards.js";
import { byId } from "./dom.js";
import { initDrafts } from "./drafts.js";
import { clearActionErrors, showError } from "./errors.js";
import { initImages } from "./images.js";
import { initMarks, syncMarks } from "./marks.js";
import { initQuestions } from "./questions.js";
import { initRecord } from "./record.js";
import { initRows } from "./rows.js";
import { restoreDraft } from "./saving.js";
import { initServer, watchServer } from "./server.js";
import { initSides } from "./sides.js";
import { initSliders } from "./sliders.js";
import { initSnippets } from "./snippets.js";
import { newDraft, onEdit, redraw, state } from "./state.js";
import { storageProblem } from "./storage.js";

// The form stays hidden until the draft is restored, so that nothing typed can be overwritten.
let storageError;
try {
  await restoreDraft();
} catch (error) {
  storageError = new Error(`A reload would lose your edits: ${storageProblem(error)}.`);
}
state.draft ??= newDraft(sampleQuestions());

onEdit(clearActionErrors);
initDrafts();
initRecord();
initImages();
initQuestions();
initSides();
initAsking();
initSliders();
initAnswers();
initSnippets();
initMarks();
initRows();
initServer();

redraw();
byId("main").hidden = false;
if (storageError) showError(storageError, "saving");
syncMarks();
watchServer();
