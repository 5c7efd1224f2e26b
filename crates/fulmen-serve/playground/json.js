// Parses and writes JSON without changing the order of keys or the digits of numbers, because both
// appear in the prompt. JavaScript's objects sort keys such as "2", and its numbers round long
// integers. So objects are parsed into Maps, and numbers keep their source text.

const MAX_INLINE_LENGTH = 80;

// Matches a string, a bracket or brace, or a bare literal. Commas and colons are skipped.
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s,:[\]{}]+/g;

// How Python spells JSON's literals.
export const PYTHON_LITERALS = { true: "True", false: "False", null: "None" };

// A number, exactly as it was typed.
class RawNumber {
  constructor(text) {
    this.text = text;
  }
}

// An object has a key twice. Any other parser would keep only the last of the two values.
export class DuplicateKeyError extends Error {
  constructor(key, line) {
    super(`Line ${line} repeats the key ${JSON.stringify(key)}; rename or remove one of the two.`);
  }
}

export function parseJson(text) {
  // The built-in parser throws on invalid JSON, so the code below can assume valid input.
  JSON.parse(text);
  const tokens = text.matchAll(TOKEN);
  let offset = 0;

  function nextToken() {
    const match = tokens.next().value;
    offset = match.index;
    return match[0];
  }

  function parseItemsUntil(closingToken, parseItem) {
    const items = [];
    for (let token = nextToken(); token !== closingToken; token = nextToken()) {
      items.push(parseItem(token));
    }
    return items;
  }

  function parseObject() {
    const object = new Map();
    parseItemsUntil("}", (keyToken) => {
      const key = JSON.parse(keyToken);
      if (object.has(key)) {
        throw new DuplicateKeyError(key, text.slice(0, offset).split("\n").length);
      }
      object.set(key, parseValue(nextToken()));
    });
    return object;
  }

  function parseValue(token) {
    if (token === "[") return parseItemsUntil("]", parseValue);
    if (token === "{") return parseObject();
    return /^[-\d]/.test(token) ? new RawNumber(token) : JSON.parse(token);
  }

  return parseValue(nextToken());
}

// Writes a value as JSON, leaving out keys whose value is undefined. The result is one line, unless
// `indent` is given and the line would be long. `literals` replaces the spellings of true, false
// and null. `lineStart` is the newline and indentation of the current level of nesting.
export function writeJson(value, indent = "", literals = {}, lineStart = "\n") {
  if (value instanceof RawNumber) return value.text;
  if (typeof value === "string") return JSON.stringify(value);
  if (value === null || typeof value !== "object") return literals[value] ?? String(value);

  const itemStart = lineStart + indent;
  const writeItem = (item) => writeJson(item, indent, literals, itemStart);
  const enclose = (open, items, close) => {
    const oneLine = open + items.join(", ") + close;
    if (!indent || oneLine.length <= MAX_INLINE_LENGTH) return oneLine;
    return open + items.map((item) => itemStart + item).join(",") + lineStart + close;
  };
  if (Array.isArray(value)) return enclose("[", value.map(writeItem), "]");

  const entries = value instanceof Map ? [...value] : Object.entries(value);
  const members = entries
    .filter(([, item]) => item !== undefined)
    .map(([key, item]) => `${JSON.stringify(key)}: ${writeItem(item)}`);
  return enclose("{", members, "}");
}

// Returns a string unchanged, and any other value as JSON.
export function displayText(value) {
  return typeof value === "string" ? value : writeJson(value);
}
