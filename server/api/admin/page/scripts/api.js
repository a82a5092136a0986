// Calling the server, and showing its errors.

const OUTAGE_STATUSES = [502, 503, 504];

let apiKey = ""; // kept nowhere else

// An error that says only that the server was away, and so is out of date once it is back.
class Outage extends Error {}

async function call(path, { body, method = body ? "POST" : "GET", label, signal }) {
  const headers = {};
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  if (body) headers["Content-Type"] = "application/json";
  if (label) headers["X-Request-Id"] = label;
  return checked(await fetch(path, { method, body: JSON.stringify(body), headers, signal }).catch(connectionLost));
}

// Like `call`, for a form with a file. `fetch` can't tell how much of it has been sent.
async function upload(path, form, signal, onProgress) {
  signal.throwIfAborted();
  const request = new XMLHttpRequest();
  request.open("POST", path);
  if (apiKey) request.setRequestHeader("Authorization", `Bearer ${apiKey}`);
  request.upload.addEventListener("progress", ({ loaded, total }) => onProgress(loaded / (total || 1)));
  signal.addEventListener("abort", () => request.abort());
  await new Promise((resolve) => {
    request.addEventListener("loadend", resolve);
    request.send(form);
  });
  if (!request.status) connectionLost();
  return checked(new Response(request.response, { status: request.status, statusText: request.statusText }));
}

async function checked(reply) {
  if (reply.ok) return reply;
  const { message = reply.statusText, code } = (await reply.json().catch(() => null))?.error ?? {};
  const Kind = OUTAGE_STATUSES.includes(reply.status) ? Outage : Error;
  throw Object.assign(new Kind(`${reply.status}: ${message}`), { status: reply.status, code });
}

function connectionLost() {
  throw new Outage("The connection to the server was lost.");
}

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(connectionLost);
    if (done) connectionLost();
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((each) => each.startsWith("data: "))) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new (event.error.code === "engine_unavailable" ? Outage : Error)(event.error.message);
      yield event;
    }
  }
}

function showError(id, error) {
  write($(id), error?.message ?? "");
  $(id).classList.toggle("outage", error instanceof Outage);
}
