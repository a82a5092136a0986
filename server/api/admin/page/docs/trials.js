// Sending a request from the page, and showing its reply as it arrives.

const MAX_SHOWN_CHARACTERS = 200_000;
const EXAMPLE_FIELDS = {
  messages: [{ role: "user", content: "Name three rivers." }],
  input: "Name three rivers.",
  prompt: "The three longest rivers are",
  max_tokens: 32,
  max_output_tokens: 32,
};
const EMPTY_VALUES = { string: "", integer: 0, number: 0, boolean: false, array: [], object: {} };

let apiKey = ""; // kept nowhere else
let modelName = "";

// Relative to the page, so that it works under any prefix.
function request(path, { headers, ...options } = {}) {
  const key = apiKey && { Authorization: `Bearer ${apiKey}` };
  return fetch(`.${path}`, { ...options, headers: { ...headers, ...key } });
}

function exampleFor(schema) {
  const { properties = {}, required = [] } = resolved(schema);
  const firstOf = (...names) => names.find((name) => name in properties);
  const names = [firstOf("model"), firstOf("messages", "input", "prompt"), firstOf("max_output_tokens", "max_tokens")];
  const values = { ...EXAMPLE_FIELDS, model: modelName };
  const valueOf = (name) => values[name] ?? EMPTY_VALUES[alternativesOf(properties[name])[0]?.type] ?? null;
  return Object.fromEntries([...names.filter(Boolean), ...required].map((name) => [name, valueOf(name)]));
}

function trialOf(method, path, bodySchema) {
  const form = $("trial").content.firstElementChild.cloneNode(true), { elements } = form;
  elements.path.value = path;
  if (bodySchema) elements.body.value = JSON.stringify(exampleFor(bodySchema), null, 2);
  else elements.body.parentElement.remove();
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const stopper = new AbortController(), shown = form.querySelector("pre");
    const content = bodySchema && { body: elements.body.value, headers: { "Content-Type": "application/json" } };
    elements.stop.onclick = () => stopper.abort();
    [elements.send.disabled, elements.stop.disabled] = [true, false];
    [elements.status.value, shown.textContent] = ["…", ""];
    try {
      const reply = await request(elements.path.value, { method, signal: stopper.signal, ...content });
      elements.status.value = `${reply.status} ${reply.statusText}`;
      await showReply(reply, shown);
    } catch {
      elements.status.value = stopper.signal.aborted ? "Stopped" : "The connection to the server was lost.";
    }
    [elements.send.disabled, elements.stop.disabled] = [false, true];
  });
  return form;
}

async function showReply(reply, shown) {
  const reader = reply.body?.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let piece; reader && !(piece = await reader.read()).done;) {
    shown.append(piece.value.slice(0, MAX_SHOWN_CHARACTERS - text.length));
    if ((text += piece.value).length > MAX_SHOWN_CHARACTERS) {
      shown.append("\n… The rest is left out.");
      return reader.cancel();
    }
  }
  if (text && reply.headers.get("Content-Type") === "application/json") {
    shown.textContent = JSON.stringify(JSON.parse(text), null, 2);
  }
}
