// A request as a program. The key is never written into one.

import { PYTHON, write } from "./json.js";

const URL_OF_ROUTE = new URL("v1/systemone", document.baseURI).href;

export function asCurl(body, needsKey) {
  const key = needsKey ? ' -H "Authorization: Bearer $FULMEN_API_KEY"' : "";
  const url = `'${URL_OF_ROUTE.replaceAll("'", "%27")}'`;
  return `curl ${url} -H 'Content-Type: application/json'${key} --data-binary @- <<'JSON'\n${write(body, "  ")}\nJSON\n`;
}

export function asPython(body, needsKey) {
  const key = needsKey ? ', "Authorization": "Bearer " + os.environ["FULMEN_API_KEY"]' : "";
  return `import json
${needsKey ? "import os\n" : ""}import urllib.request

body = ${write(body, "    ", PYTHON)}
headers = {"Content-Type": "application/json"${key}}
request = urllib.request.Request(${JSON.stringify(URL_OF_ROUTE)}, json.dumps(body).encode(), headers)
with urllib.request.urlopen(request) as response:
    print(json.dumps(json.load(response)["answers"], indent=2))
`;
}
