// Loading the API's description, with a key if the server asks for one, and listing its routes.

async function load() {
  write($("problem"), "");
  try {
    const reply = await request("/openapi.json");
    $("key-form").hidden = reply.status !== 401;
    if (reply.status === 401) {
      $("key").focus();
      return write($("problem"), apiKey && "The server doesn't know that key.");
    }
    if (!reply.ok) return write($("problem"), `The server answered ${reply.status} for /openapi.json.`);
    spec = await reply.json();
    modelName = (await (await request("/v1/models")).json()).data?.[0].id ?? ""; // none while the model loads
  } catch {
    return write($("problem"), "The connection to the server was lost.");
  }
  write($("version"), spec.info.version);
  $("filter").hidden = false;
  $("routes").replaceChildren(...Object.entries(spec.paths).flatMap(
    ([path, operations]) => Object.entries(operations).map(([method, operation]) => routeOf(method, path, operation)),
  ));
}

function routeOf(method, path, operation) {
  const line = [
    element("code", `method ${method}`, method.toUpperCase()),
    element("code", "", path),
    element("span", "faint", operation.summary),
  ];
  return disclosure("card route", line, () => {
    const [[type, { schema } = {}] = []] = Object.entries(operation.requestBody?.content ?? {});
    const columns = element("div", ""), isJson = !type || type === "application/json";
    const trial = isJson ? trialOf(method.toUpperCase(), path, schema) : element("p", "faint", `Send it as ${type}.`);
    columns.append(referenceOf(operation, schema), trial);
    return [columns];
  });
}

function referenceOf({ description, parameters = [] }, bodySchema) {
  const reference = element("div", "stack"), objects = bodySchema ? objectsIn(bodySchema) : [];
  if (description) reference.append(element("p", "", description));
  for (const [place, heading] of Object.entries({ path: "In the path", query: "In the query", header: "Headers" })) {
    const fields = parameters.filter((each) => each.in === place);
    if (fields.length) reference.append(element("h3", "", heading), fieldList(fields));
  }
  if (objects.length) reference.append(element("h3", "", "In the body"), ...objectLists(objects));
  if (!reference.children.length) reference.append(element("p", "faint", "It takes no parameters."));
  return reference;
}

$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  [apiKey, $("key").value] = [$("key").value.trim(), ""];
  load();
});

$("filter").addEventListener("input", () => {
  const wanted = $("filter").value.trim().toLowerCase();
  for (const route of $("routes").children) route.hidden = !route.firstChild.textContent.toLowerCase().includes(wanted);
});
