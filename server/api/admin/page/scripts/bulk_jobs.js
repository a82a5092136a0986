// Jobs that fill every slot, to show a preemption. They are the prompts of one request, so they need one connection.

const BULK_PRIORITY = 10, BULK_MS = 60_000, BULK_TOKENS = 1000, MAX_PROMPTS = 1024;
const MAX_BULK_TABS = 3; // A browser's tabs share six connections to a server, and polls and prompts need some.

const tabs = new BroadcastChannel("headway bulk jobs"), tabId = Math.random();
const laterTabs = new Set(); // those whose jobs run, and began after this one's
let bulk = null;

async function startBulk() {
  const { signal } = (bulk = new AbortController()), timer = setTimeout(() => bulk.abort(), BULK_MS);
  showError("bulk-error", null);
  write($("bulk-note"), "");
  enableButtons();
  laterTabs.clear();
  tabs.postMessage({ tabId, hasJobs: true });
  try {
    for (;;) await fillSlots(signal);
  } catch (error) {
    if (!signal.aborted) {
      showError("bulk-error", error);
      write($("bulk-note"), `The jobs ended: ${causeOf(error)}.`);
    }
  }
  clearTimeout(timer);
  bulk = null;
  enableButtons();
  tabs.postMessage({ tabId, hasJobs: false });
}

async function fillSlots(signal) {
  const body = {
    prompt: Array(Math.min(server.slots || 1, MAX_PROMPTS)).fill("Once upon a time"),
    max_tokens: Math.min(BULK_TOKENS, Math.floor(server.max_model_len / 2)),
    ignore_eos: true,
    priority: Math.max(BULK_PRIORITY, server.best_priority + 1), // so that this key's prompt can outrank them
  };
  await (await call("v1/completions", { body, signal, label: "bulk jobs" })).text().catch(connectionLost);
}

function makeRoomForTab({ data }) {
  if (data.hasJobs) laterTabs.add(data.tabId);
  else laterTabs.delete(data.tabId);
  if (!bulk || laterTabs.size < MAX_BULK_TABS) return;
  bulk.abort();
  write($("bulk-note"), "The jobs ended: those of other tabs fill the slots now.");
}

$("bulk").addEventListener("click", startBulk);
$("stop-bulk").addEventListener("click", () => bulk.abort());
tabs.addEventListener("message", makeRoomForTab);
