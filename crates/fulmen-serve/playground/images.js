// The controls for the record's images. A text refers to one by a placeholder such as "[image 2]",
// and removing an image never makes a placeholder mean another one.

import { mapCardTexts } from "./cards.js";
import { byId, element, removeButton, span } from "./dom.js";
import { PlacedError, attempt } from "./errors.js";
import { currentSides } from "./sides.js";
import { edit, onRedraw, state } from "./state.js";

const MAX_IMAGE_MIB = 20;
const PLACEHOLDER = /\[image ([1-9]\d*)\]/g;

export const placeholder = (index) => `[image ${index + 1}]`;

// Returns the index of each image that `text` refers to.
export function referredImages(text) {
  return [...text.matchAll(PLACEHOLDER)].map(([, number]) => number - 1);
}

// Returns the `images` field of a request.
export function currentImages() {
  const { images } = state.draft;
  const gap = images.indexOf(null);
  if (gap >= 0) {
    const message = `${placeholder(gap)} is missing. Add an image in its place, or remove it.`;
    throw new PlacedError(message, "images");
  }
  return images.length > 0 ? images : undefined;
}

function imagesInQuestions() {
  const { isJson, json, cards } = state.draft;
  return referredImages(isJson ? json : JSON.stringify(cards));
}

function isReferredTo(index) {
  return [...referredImages(state.draft.record), ...imagesInQuestions()].includes(index);
}

// Removes an image that nothing refers to, and renumbers the placeholders of the later ones.
function removeAndRenumber(removedIndex) {
  const { record, images, json, cards, hasEditedQuestions } = state.draft;
  const changesQuestions = imagesInQuestions().some((index) => index > removedIndex);
  const renumber = (text) =>
    text.replace(PLACEHOLDER, (found, number) => {
      const index = number - 1;
      return index > removedIndex ? placeholder(index - 1) : found;
    });
  edit({
    images: images.toSpliced(removedIndex, 1),
    record: renumber(record),
    json: renumber(json),
    cards: cards.map((card) => mapCardTexts(card, renumber)),
    hasEditedQuestions: hasEditedQuestions || changesQuestions,
  });
}

// An image that a text refers to leaves a gap, which the next new image fills.
function removeImage(index) {
  const { images } = state.draft;
  if (!isReferredTo(index)) {
    removeAndRenumber(index);
  } else if (images[index]) {
    edit({ images: images.with(index, null) });
  } else {
    throw new Error(`The record or a question refers to ${placeholder(index)}; change that first.`);
  }
  byId("add-images").focus();
}

function thumbnail(src, index) {
  const name = placeholder(index);
  return element(
    "li",
    { className: "aside" },
    src ? element("img", { src, alt: "" }) : span("gap", "missing"),
    name,
    removeButton(`Remove ${name}`, () => attempt("images", () => removeImage(index))),
  );
}

const readsImages = () => Boolean(currentSides()[0]?.served.images);

function showImages() {
  const { images } = state.draft;
  byId("images").replaceChildren(...images.map(thumbnail));
  byId("image-picker").hidden = !readsImages();
  // The images stay in sight under a model that reads none, because they are still sent.
  byId("image-area").hidden = !readsImages() && images.length === 0;
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function readImage(file) {
  const notAnImage = new Error(`${file.name} is not a PNG, JPEG, WebP or GIF file.`);
  if (!byId("image-files").accept.split(",").includes(file.type)) throw notAnImage;
  if (file.size > MAX_IMAGE_MIB * 2 ** 20) {
    throw new Error(`${file.name} is over ${MAX_IMAGE_MIB} MiB; scale it down.`);
  }
  const src = await readAsDataUrl(file);
  // A file's type comes from its name, so only loading it shows whether it is an image.
  return new Promise((resolve, reject) => {
    element("img", { onload: () => resolve(src), onerror: () => reject(notAnImage), src });
  });
}

// Adds every file that is an image, and then reports the others.
async function addImages(files) {
  if (!readsImages()) throw new Error("This model reads no images.");
  const problems = [];
  for (const file of files) {
    try {
      const image = await readImage(file);
      const { images } = state.draft;
      const gap = images.indexOf(null);
      edit({ images: gap >= 0 ? images.with(gap, image) : [...images, image] });
    } catch (error) {
      problems.push(error.message);
    }
  }
  if (problems.length > 0) throw new Error(problems.join(" "));
}

// Handles a drag or paste event that holds files, and passes them to `onFiles` if it is given.
function listenForFiles(eventName, onFiles) {
  addEventListener(eventName, (event) => {
    const transfer = event.dataTransfer ?? event.clipboardData;
    if (!transfer?.types.includes("Files")) return;
    // Cells copied from a spreadsheet come with a picture of themselves. Paste them as text.
    if (eventName === "paste" && transfer.types.includes("text/plain")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", eventName === "dragover");
    onFiles?.([...transfer.files]);
  });
}

export function initImages() {
  onRedraw(showImages, () => [state.draft.images, readsImages()]);
  const addFiles = (files) => attempt("images", () => addImages(files));
  byId("add-images").onclick = () => byId("image-files").click();
  byId("image-files").onchange = ({ target }) => {
    addFiles([...target.files]);
    target.value = "";
  };
  listenForFiles("dragover");
  listenForFiles("dragleave");
  listenForFiles("drop", addFiles);
  listenForFiles("paste", addFiles);
}
