export const byId = (id) => document.getElementById(id);

// The only way that anything enters the page. Strings become text, never markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const button = (text, onclick, properties = {}) => element("button", { type: "button", onclick, ...properties }, text);

// `choices` are pairs of a value and its text.
export function select(ariaLabel, choices, value) {
  const options = choices.map(([own, text]) => element("option", { value: own, selected: own === value }, text));
  return element("select", { ariaLabel }, options);
}
