// The inputs for the record, which is the text or JSON that the questions ask about, and its images.

import { button, byId, element } from "./dom.js";
import { parseJson } from "./json.js";

const MAX_IMAGE_BYTES = 20 * 1024 * 1024;

// The attached images, as data URLs.
const images = [];

// Returns the parsed record if it is a JSON object or array, and otherwise its text.
function currentState() {
  const text = byId("record").value;
  try {
    return /^\s*[[{]/.test(text) ? parseJson(text) : text;
  } catch {
    return text;
  }
}

// Returns the `state` and `images` fields of a request.
export function currentRecord() {
  return { state: currentState(), images: images.length ? [...images] : undefined };
}

function thumbnail(src, index) {
  const remove = () => {
    images.splice(index, 1);
    showImages();
    byId("add-images").focus();
  };
  const name = `[image ${index + 1}]`;
  const removeButton = button("×", remove, { className: "quiet", ariaLabel: `Remove ${name}` });
  const image = element("img", { src, alt: "" });
  return element("li", { className: "aside" }, image, name, removeButton);
}

function showImages() {
  byId("images").replaceChildren(...images.map(thumbnail));
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function addImages(files) {
  if (byId("image-area").hidden) throw new Error("This model reads no images.");
  const acceptedTypes = byId("image-files").accept.split(",");
  for (const file of files) {
    if (!acceptedTypes.includes(file.type)) {
      throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF file.`);
    }
    if (file.size > MAX_IMAGE_BYTES) throw new Error(`${file.name} is over 20 MiB.`);
    images.push(await readAsDataUrl(file));
    showImages();
  }
}

function showRecordKind() {
  byId("record-kind").textContent = typeof currentState() === "string" ? "text" : "JSON";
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

// `withErrorDisplay` wraps an action so that the page shows any error that the action throws.
export function initRecord(withErrorDisplay) {
  byId("record").oninput = showRecordKind;
  showRecordKind();

  const addFiles = withErrorDisplay(addImages);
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
