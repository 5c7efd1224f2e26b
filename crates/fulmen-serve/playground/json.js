// JSON whose key order and digits survive, as both reach the prompt. JavaScript's objects sort keys such as "2", and its
// numbers round long integers, so objects are Maps here and numbers keep their spelling.

class Digits {
  constructor(text) {
    this.text = text;
  }
}

export function parse(text) {
  JSON.parse(text);
  const tokens = text.matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s,:[\]{}]+/g);
  const next = () => tokens.next().value[0];
  const until = (end, read) => {
    const items = [];
    for (let token = next(); token !== end; token = next()) items.push(read(token));
    return items;
  };
  const value = (token) => {
    if (token === "[") return until("]", value);
    if (token === "{") return new Map(until("}", (key) => [JSON.parse(key), value(next())]));
    return /^[-\d]/.test(token) ? new Digits(token) : JSON.parse(token);
  };
  return value(next());
}

export const PYTHON = { true: "True", false: "False", null: "None" };

// On one line, unless there is an `indent`. Keys whose value is undefined are left out.
export function write(value, indent = "", words = {}, margin = "\n") {
  if (value instanceof Digits) return value.text;
  if (typeof value === "string") return JSON.stringify(value);
  if (value === null || typeof value !== "object") return words[value] ?? String(value);
  const inner = (item) => write(item, indent, words, margin + indent);
  const entries = () => (value instanceof Map ? [...value] : Object.entries(value)).filter(([, item]) => item !== undefined);
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = open === "[" ? value.map(inner) : entries().map(([key, item]) => `${JSON.stringify(key)}: ${inner(item)}`);
  const line = open + items.join(", ") + close;
  if (!indent || line.length <= 80) return line;
  return open + items.map((item) => margin + indent + item).join(",") + margin + close;
}

// A value as people read it.
export const show = (value) => (typeof value === "string" ? value : write(value));
