// The list of batches: their progress, and the controls to reprioritise, cancel and download them.

const BATCHES_AT_FIRST = 20, BATCHES_PER_CALL = 100;
const POLLS_PER_LISTING = 2;
const RUNNING_STATUSES = ["validating", "in_progress"];
const ENDED_STATUSES = ["completed", "failed", "expired", "cancelled"];

let batches = [], batchesWanted = BATCHES_AT_FIRST;
let listing = null, pollsUntilListing = 0;
let batchCalls = new AbortController(); // of the present key
let batchToCancel = null;

const batchNameOf = (batch) => batch.metadata?.description || batch.id;
const batchAt = (row) => batches.find(({ id }) => id === row.dataset.id);
const rowOf = (id) => $("batch-list").querySelector(`[data-id="${CSS.escape(id)}"]`);

// It follows the timeline's polls, and so rests while they do. A slow store holds up only this list.
function pollBatches() {
  if (--pollsUntilListing <= 0 && !listing && $("store-off").hidden) listBatches();
}

// Drops a listing that is under way, since it may be older than a change that this page has just made.
async function listBatches() {
  listing?.abort();
  const mine = (listing = new AbortController());
  const signal = AbortSignal.any([mine.signal, batchCalls.signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]);
  pollsUntilListing = POLLS_PER_LISTING;
  try {
    drawBatches(await fetchBatches(signal));
    showListingError(null);
  } catch (error) {
    if (listing === mine) showListingError(error);
  }
  if (listing === mine) listing = null;
}

async function fetchBatches(signal) {
  const found = { data: [], has_more: true };
  while (found.has_more && found.data.length < batchesWanted) {
    const query = new URLSearchParams({ limit: Math.min(batchesWanted - found.data.length, BATCHES_PER_CALL) });
    if (found.data.length) query.set("after", found.data.at(-1).id);
    const page = await (await call(`v1/batches?${query}`, { signal })).json();
    found.data.push(...page.data);
    found.has_more = page.has_more;
  }
  return found;
}

function showListingError(error) {
  const isOff = error?.code === "store_disabled";
  if (isOff) drawBatches({ data: [] });
  $("store-off").hidden = !isOff;
  $("upload-form").hidden = isOff;
  $("batch-list").classList.toggle("outdated", Boolean(error));
  write($("listing-error"), error && !isOff ? `The list can't be updated. ${error.message}` : "");
}

// Leaves nothing of one key's batches for the next key.
function forgetBatches() {
  batchCalls.abort();
  batchCalls = new AbortController();
  [listing, pollsUntilListing, batchesWanted] = [null, 0, BATCHES_AT_FIRST];
  drawBatches({ data: [] });
  showListingError(null);
  write($("upload-error"), "");
  $("cancel-dialog").close();
}

function drawBatches({ data, has_more: hasMore }) {
  batches = data;
  syncChildren($("batch-list"), batches, ({ id }) => id, newBatchRow, drawBatch);
  $("older-batches").hidden = !hasMore;
}

function newBatchRow() {
  const row = $("batch").content.firstElementChild.cloneNode(true), form = row.querySelector("form");
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    actOn(row, changePriority);
  });
  form.addEventListener("keydown", (event) => event.key === "Escape" && form.reset());
  row.querySelector(".cancel").addEventListener("click", () => askToCancel(row));
  for (const button of row.querySelectorAll("[data-file]")) {
    button.addEventListener("click", () => actOn(row, (batch) => download(batch, button)));
  }
  return row;
}

function drawBatch(row, batch) {
  const part = (selector) => row.querySelector(selector), focused = row.querySelector(":focus");
  const { total = 0, completed = 0, failed = 0 } = batch.request_counts ?? {};
  const isRunning = RUNNING_STATUSES.includes(batch.status);
  const wasCutShort = ["cancelling", "cancelled", "expired"].includes(batch.status);
  row.dataset.status = batch.status;
  row.ariaLabel = batchNameOf(batch);
  write(part(".batch-name"), batchNameOf(batch));
  write(part(".origin"), originOf(batch));
  write(part(".status"), spoken(batch.status));
  write(part(".lines"), total ? `${count(completed + failed)} of ${plural(total, "line")}` : "");
  write(part(".failures"), failed ? `${count(failed)} failed${wasCutShort ? " or not run" : ""}` : "");
  write(part(".outlook"), outlookOf(batch));
  Object.assign(part("progress"), { max: total || 1, value: completed + failed });
  part("form").hidden = !isRunning || server.scheduling_policy === "fcfs";
  part(".cancel").hidden = !isRunning;
  for (const button of row.querySelectorAll("[data-file]")) button.hidden = !batch[`${button.dataset.file}_file_id`];
  // A field shows its default only until someone edits it, so a poll can't undo their typing.
  if (part("input").defaultValue !== `${batch.priority}`) part("input").defaultValue = batch.priority;
  drawProblems(part("details"), batch.errors?.data ?? []);
  if (focused && !focused.checkVisibility()) row.focus({ preventScroll: true });
}

function originOf(batch) {
  const facts = [batchNameOf(batch) !== batch.id && batch.id, batch.key && `key ${batch.key}`];
  return facts.filter(Boolean).join(", ");
}

function outlookOf(batch) {
  if (ENDED_STATUSES.includes(batch.status)) return `Ended ${clockTime(batch[`${batch.status}_at`])}`;
  if (batch.waiting_for) return `Waiting for: ${batch.waiting_for}`;
  if (!batch.estimated_end_at) return "";
  const estimate = `Ends about ${clockTime(batch.estimated_end_at)}`;
  return estimate + (batch.estimated_end_at > batch.expires_at ? `, but expires ${clockTime(batch.expires_at)}` : "");
}

function drawProblems(details, problems) {
  const textOf = ({ line, message }) => (line ? `Line ${line}: ${message}` : message);
  details.hidden = !problems.length;
  write(details.querySelector("summary"), `${plural(problems.length, "problem")} to fix`);
  syncChildren(details.querySelector("ul"), [...new Set(problems.map(textOf))], String, () => element("li", ""), write);
}

// Runs one of a row's controls, and shows in that row what went wrong.
async function actOn(row, action) {
  write(row.querySelector(".error[role=alert]"), "");
  try {
    await action(batchAt(row), row);
  } catch (error) {
    write(row.querySelector(".error[role=alert]"), error.message);
  }
}

async function changePriority(batch, row) {
  const field = row.querySelector("input"), asked = field.valueAsNumber;
  const options = { method: "PATCH", body: { priority: asked }, signal: batchCalls.signal };
  const changed = await (await call(`v1/batches/${batch.id}`, options)).json();
  drawBatch(row, changed);
  if (field.valueAsNumber === asked) field.form.reset();
  showAppliedPriority(changed, asked);
  listBatches();
}

function showAppliedPriority({ id, priority }, asked) {
  const limit = priority === asked ? "" : `, not ${signed(asked)}: its key may ask for no better`;
  const note = rowOf(id)?.querySelector(".note");
  if (note) write(note, `Priority set to ${signed(priority)}${limit}.`);
}

// A cancel can't be undone, and a new batch may have moved the rows just before the click.
function askToCancel(row) {
  batchToCancel = row;
  write($("cancel-name"), batchNameOf(batchAt(row)));
  $("cancel-dialog").showModal();
}

async function cancelBatch(_, row) {
  await call(`v1/batches/${row.dataset.id}/cancel`, { method: "POST", signal: batchCalls.signal });
  listBatches();
}

// A plain link can't carry the key, so the page fetches the file and then hands it to the browser.
async function download(batch, button) {
  if (button.ariaBusy) return;
  const kind = button.dataset.file;
  button.ariaBusy = "true";
  try {
    const reply = await call(`v1/files/${batch[`${kind}_file_id`]}/content`, { signal: batchCalls.signal });
    const href = URL.createObjectURL(await reply.blob().catch(connectionLost));
    Object.assign(element("a", ""), { href, download: `${batch.id}_${kind}.jsonl` }).click();
    URL.revokeObjectURL(href);
  } finally {
    button.ariaBusy = null;
  }
}

$("older-batches").addEventListener("click", () => {
  batchesWanted = batches.length + BATCHES_PER_CALL;
  listBatches();
});
$("keep-batch").addEventListener("click", () => $("cancel-dialog").close());
$("cancel-batch").addEventListener("click", () => {
  $("cancel-dialog").close();
  actOn(batchToCancel, cancelBatch);
});
