// Copies the request of the answers on display, as a curl command or a Python program. A snippet
// reads the API key from the environment, and never contains the key itself.

import { button, byId } from "./dom.js";
import { PYTHON_LITERALS, writeJson } from "./json.js";
import { needsKey } from "./server.js";
import { onRedraw, state } from "./state.js";

const ENDPOINT_URL = new URL("v1/systemone", document.baseURI).href;

function asCurl(body) {
  const authHeader = needsKey() ? ' -H "Authorization: Bearer $FULMEN_API_KEY"' : "";
  const url = `'${ENDPOINT_URL.replaceAll("'", "%27")}'`;
  return `curl ${url} -H 'Content-Type: application/json'${authHeader} --data-binary @- <<'JSON'
${writeJson(body, "  ")}
JSON
`;
}

function asPython(body) {
  const auth = needsKey() ? ', "Authorization": "Bearer " + os.environ["FULMEN_API_KEY"]' : "";
  return `import json
${needsKey() ? "import os\n" : ""}import urllib.request

url = ${JSON.stringify(ENDPOINT_URL)}
body = ${writeJson(body, "    ", PYTHON_LITERALS)}
headers = {"Content-Type": "application/json"${auth}}
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
with urllib.request.urlopen(request) as response:
    print(json.dumps(json.load(response)["answers"], indent=2))
`;
}

async function showAndCopy(text) {
  byId("snippet").textContent = text;
  byId("snippet").hidden = false;
  try {
    await navigator.clipboard.writeText(text);
    byId("copied").textContent = "Copied.";
  } catch {
    // Browsers offer the clipboard only to secure origins.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copied").textContent = "Selected below; press Ctrl+C.";
  }
}

function showButtons() {
  const sides = state.result?.sides ?? [];
  const buttons = sides.flatMap(({ letter, body }) => {
    const verb = sides.length > 1 ? `Copy ${letter}` : "Copy";
    return [
      button(`${verb} as curl`, () => showAndCopy(asCurl(body))),
      button(`${verb} as Python`, () => showAndCopy(asPython(body))),
    ];
  });
  byId("copy-buttons").replaceChildren(...buttons);
  byId("snippet").hidden = true;
  byId("copied").textContent = "";
}

export function initSnippets() {
  onRedraw(showButtons, () => [state.result]);
}
