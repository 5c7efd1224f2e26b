// Writes a request as a curl command or a Python program. A snippet reads the API key from the
// environment, and never contains the key itself.

import { PYTHON_LITERALS, writeJson } from "./json.js";

const ENDPOINT_URL = new URL("v1/systemone", document.baseURI).href;

export function asCurl(body, needsKey) {
  const authHeader = needsKey ? ' -H "Authorization: Bearer $FULMEN_API_KEY"' : "";
  const url = `'${ENDPOINT_URL.replaceAll("'", "%27")}'`;
  return `curl ${url} -H 'Content-Type: application/json'${authHeader} --data-binary @- <<'JSON'\n${writeJson(body, "  ")}\nJSON\n`;
}

export function asPython(body, needsKey) {
  const authHeader = needsKey ? ', "Authorization": "Bearer " + os.environ["FULMEN_API_KEY"]' : "";
  return `import json
${needsKey ? "import os\n" : ""}import urllib.request

body = ${writeJson(body, "    ", PYTHON_LITERALS)}
headers = {"Content-Type": "application/json"${authHeader}}
request = urllib.request.Request(${JSON.stringify(ENDPOINT_URL)}, json.dumps(body).encode(), headers)
with urllib.request.urlopen(request) as response:
    print(json.dumps(json.load(response)["answers"], indent=2))
`;
}
