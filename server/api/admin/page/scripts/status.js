// Polls the timeline, hands each answer to the other parts, and shows the server's state or asks for a key.

const POLL_MS = 500, RETRY_MS = 2000, POLL_SLOW_MS = 3000, POLL_TIMEOUT_MS = 10_000;
const STATES = {
  ready: ["Ready", ""],
  loading: ["Loading", "The model is loading."],
  restarting: ["Restarting", "The engine is restarting. Open requests go on when it is back."],
  draining: ["Draining", "The server is shutting down. Requests that have started may finish."],
  stopped: ["Stopped", "The server has stopped. This page keeps trying."],
  slow: ["No answer yet", "The server is slow to answer, so the picture is behind."],
  unreachable: ["Unreachable", "The server doesn't answer. This page keeps trying."],
  locked: ["Needs a key", ""],
};

let server = null; // the latest answer that had data
let polling = new AbortController(), pollTimer, state = "connecting";

async function poll() {
  clearTimeout(pollTimer);
  polling.abort();
  if (document.hidden || !$("key-form").hidden) return;
  const mine = (polling = new AbortController());
  const slowTimer = setTimeout(() => state === "ready" && showState("slow"), POLL_SLOW_MS);
  let answer;
  try {
    const signal = AbortSignal.any([mine.signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]);
    answer = await (await call(`scheduler/timeline?window_s=${$("window").value}`, { signal })).json();
  } catch (error) {
    if (mine.signal.aborted) return;
    if (error.status === 401) return askForKey(apiKey && "The server doesn't know that key.");
    pollTimer = setTimeout(poll, RETRY_MS);
    return showState("unreachable");
  } finally {
    clearTimeout(slowTimer);
  }
  pollTimer = setTimeout(poll, POLL_MS);
  show(answer);
}

function show(answer) {
  write($("model"), answer.model);
  write($("scope"), answer.key ? `Key ${answer.key}: ${answer.admin ? "all requests" : "its own requests"}` : "");
  $("forget-key").hidden = !apiKey;
  if (answer.requests) {
    if (answer.scheduling_policy !== server?.scheduling_policy) offerPriorities(answer.scheduling_policy !== "fcfs");
    server = { ...answer, time: new Date().toLocaleTimeString() };
    $("controls").hidden = !answer.generates;
    remember(answer);
    showSummary();
    if (!isFrozen) draw();
    pollBatches();
  }
  showState(answer.state);
}

function showState(newState) {
  state = $("state").dataset.state = newState;
  write($("state"), STATES[state][0]);
  write($("notice"), STATES[state][1]);
  document.body.classList.toggle("stale", !["ready", "restarting", "draining"].includes(state));
  if (state === "ready") for (const { id } of document.querySelectorAll(".outage")) showError(id, null);
  if (["unreachable", "loading"].includes(state)) showListingError(null); // the next server may have a store
  enableButtons();
  drawAxis();
}

// Starting and stopping have a button each, so that no double click or repeated key undoes itself.
function enableButtons() {
  const takesRequests = ["ready", "slow", "restarting"].includes(state);
  $("send").disabled = !takesRequests || Boolean(sending);
  $("start-batch").disabled = !takesRequests;
  $("stop").disabled = !sending;
  $("bulk").disabled = !takesRequests || server.scheduling_policy === "fcfs" || Boolean(bulk);
  $("stop-bulk").disabled = !bulk;
}

function offerPriorities(areHonoured) {
  for (const field of [$("priority"), $("batch-priority")]) {
    if (field.disabled === areHonoured) field.value = areHonoured ? field.defaultValue : 0;
    field.disabled = !areHonoured;
  }
  write($("bulk-note"), areHonoured ? "" : "This server ignores priorities: it runs with --scheduling-policy fcfs.");
}

function askForKey(problem) {
  apiKey = "";
  for (const work of [polling, sending, bulk]) work?.abort();
  drawn = null;
  clearSelection();
  clearAnswer();
  forgetBatches();
  for (const id of ["lanes", "handovers", "scope", "left-out", "bulk-error"]) $(id).replaceChildren();
  freeze(false);
  showState("locked");
  write($("key-error"), problem);
  $("forget-key").hidden = true;
  $("key-form").hidden = false;
  $("key").focus();
}

$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  $("key-form").reset();
  $("key-form").hidden = true;
  poll();
});
$("forget-key").addEventListener("click", () => askForKey(""));
document.addEventListener("visibilitychange", poll);
