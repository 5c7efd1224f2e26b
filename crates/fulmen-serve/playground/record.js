// The record and its images.

import { button, byId, element } from "./dom.js";
import { parse } from "./json.js";

const MAX_IMAGE_BYTES = 20 << 20;
const images = [];

// An object or a list if it is one, and otherwise the text.
function state() {
  const text = byId("record").value;
  try {
    return /^\s*[[{]/.test(text) ? parse(text) : text;
  } catch {
    return text;
  }
}

export const record = () => ({ state: state(), images: images.length ? [...images] : undefined });

function showImages() {
  const item = (src, at) => {
    const remove = () => {
      images.splice(at, 1);
      showImages();
      byId("add-images").focus();
    };
    const name = `[image ${at + 1}]`;
    const properties = { className: "quiet", ariaLabel: `Remove ${name}` };
    return element("li", { className: "aside" }, element("img", { src, alt: "" }), name, button("×", remove, properties));
  };
  byId("images").replaceChildren(...images.map(item));
}

async function addImages(files) {
  if (byId("image-area").hidden) throw new Error("This model reads no images.");
  for (const file of files) {
    if (!byId("image-files").accept.split(",").includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF file.`);
    if (file.size > MAX_IMAGE_BYTES) throw new Error(`${file.name} is over 20 MiB.`);
    const reader = new FileReader();
    await new Promise((resolve, reject) => {
      Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(file);
    });
    images.push(reader.result);
    showImages();
  }
}

// `guard` wraps an action so that its error is shown.
export function startRecord(guard) {
  const showKind = () => (byId("record-kind").textContent = typeof state() === "string" ? "text" : "JSON");
  byId("record").oninput = showKind;
  showKind();

  const add = guard(addImages);
  byId("add-images").onclick = () => byId("image-files").click();
  byId("image-files").onchange = ({ target }) => {
    add([...target.files]);
    target.value = "";
  };
  const onFiles = (name, handle) =>
    addEventListener(name, (event) => {
      const carried = event.dataTransfer ?? event.clipboardData;
      // Cells copied from a spreadsheet come with a picture of themselves.
      if (!carried?.types.includes("Files") || (name === "paste" && carried.types.includes("text/plain"))) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", name === "dragover");
      handle?.([...carried.files]);
    });
  ["dragover", "dragleave"].forEach((name) => onFiles(name));
  ["drop", "paste"].forEach((name) => onFiles(name, add));
}
