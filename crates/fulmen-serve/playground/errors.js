// Shows each error beside the control that caused it. A "place" names such a spot, which is an
// element with `data-place`. The user's next edit or action clears every place, except those with
// `data-lasting`. Those describe a condition, and whoever reports it clears it when it ends.

import { element, setText } from "./dom.js";

// An error that belongs at one of `places`. The first that is on the page shows it.
export class PlacedError extends Error {
  constructor(message, ...places) {
    super(message);
    this.places = places;
  }
}

// Creates a place in a part of the page that is built by a script.
export function errorPlace(place) {
  const node = element("p", { className: "error" });
  node.setAttribute("role", "alert");
  node.dataset.place = place;
  return node;
}

function findPlace(places) {
  const nodes = [...document.querySelectorAll("[data-place]")];
  const shownNodes = nodes.filter((node) => !node.closest("[hidden]"));
  for (const place of places) {
    const node = shownNodes.find(({ dataset }) => dataset.place === place);
    if (node) return node;
  }
  return nodes.find(({ dataset }) => dataset.place === "ask");
}

// Shows `error` at its own place, or else at `place`. Returns the element that shows it.
export function showError(error, place) {
  const node = findPlace([...(error.places ?? []), place]);
  setText(node, error.message);
  return node;
}

function clearAll(selector) {
  for (const node of document.querySelectorAll(selector)) setText(node, "");
}

export const clearLastingError = (place) => clearAll(`[data-place="${place}"]`);

export const clearActionErrors = () => clearAll("[data-place]:not([data-lasting])");

// Runs something that the user has asked for. If it fails, the error is shown and scrolled into
// view. `place` is that of the control that the user has used.
export async function attempt(place, action) {
  clearActionErrors();
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") showError(error, place).scrollIntoView({ block: "nearest" });
  }
}
