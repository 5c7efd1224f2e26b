// Small helpers that find and build DOM elements.

export const byId = (id) => document.getElementById(id);

// Creates an element with the given properties and children. Lists of children are flattened, and
// empty children such as `false` are skipped. All content enters the page this way or through
// `textContent`, so strings always become text and never markup.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const span = (className, ...children) => element("span", { className }, ...children);

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

export function removeButton(ariaLabel, remove) {
  return button("×", remove, { className: "quiet", ariaLabel });
}

// Creates a drop-down list. Each of `choices` is a `{ value, text }` object.
export function select(ariaLabel, choices, selectedValue) {
  const options = choices.map(({ value, text }) =>
    element("option", { value, selected: value === selectedValue }, text),
  );
  return element("select", { ariaLabel }, options);
}

// Sets a control's value only if it differs, because setting it moves the caret.
export function setValue(control, value) {
  if (control.value !== value) control.value = value;
}

// Sets a node's text only if it differs, because a screen reader announces each change of a status.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
