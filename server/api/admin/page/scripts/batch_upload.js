// Uploads a file, and starts a batch from it.

const COMPLETION_WINDOW = "24h";
const MAX_FILE_BYTES = 2 ** 30; // the server's limit. A browser would send the whole file before it read the refusal
const SAMPLE_BYTES = [2 ** 20, 2 ** 26]; // how much of a file is read for its endpoint: more, if no line fits in less
const USUAL_ENDPOINT = "/v1/chat/completions";

let uploading = null;

async function startBatch(event) {
  event.preventDefault();
  if (uploading) return;
  const [file] = $("batch-file").files, { signal: keySignal } = batchCalls;
  const priority = $("batch-priority").disabled ? undefined : $("batch-priority").valueAsNumber;
  uploading = new AbortController();
  write($("upload-error"), "");
  showUpload(0);
  try {
    const batch = await createBatch(file, priority, AbortSignal.any([uploading.signal, keySignal]));
    $("batch-file").value = "";
    await listBatches();
    revealBatch(batch, priority);
  } catch (error) {
    const cause = uploading.signal.aborted ? "You stopped it." : error.message;
    if (!keySignal.aborted) write($("upload-error"), `${file.name} was not started. ${cause}`);
  }
  uploading = null;
  showUpload(0);
}

function showUpload(share) {
  const hadFocus = document.activeElement === $("stop-upload");
  $("upload-progress").value = share;
  $("upload-progress").hidden = $("stop-upload").hidden = !uploading;
  if (hadFocus && !uploading) $("batch-file").focus();
}

async function createBatch(file, priority, signal) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`It has more than ${MAX_FILE_BYTES / 2 ** 30} GiB. Split it.`);
  const endpoint = await endpointOf(file), form = new FormData();
  form.append("purpose", "batch");
  form.append("file", file);
  const { id } = await (await upload("v1/files", form, signal, showUpload)).json();
  const metadata = { description: file.name };
  const body = { input_file_id: id, endpoint, completion_window: COMPLETION_WINDOW, priority, metadata };
  try {
    // Without the signal, since it is too late to stop: the server might start the batch all the same.
    return await (await call("v1/batches", { body })).json();
  } catch (error) {
    // The page lists no files, so this one would take up the store's space unseen.
    if (error.status) call(`v1/files/${id}`, { method: "DELETE" }).catch(() => {});
    throw error;
  }
}

function revealBatch(batch, asked) {
  const row = rowOf(batch.id);
  if (!row) return;
  row.querySelector("details").open = true;
  row.scrollIntoView({ block: "nearest" });
  if (batch.priority > asked) showAppliedPriority(batch, asked);
}

// The url that most of the first lines have. If none has one, any endpoint will do: the server then names the faults.
async function endpointOf(file) {
  for (const size of SAMPLE_BYTES) {
    const lines = decode(new Uint8Array(await file.slice(0, size).arrayBuffer())).split(/[\r\n]+/);
    const groups = Map.groupBy(lines.flatMap(urlsIn), (url) => url);
    const [commonest] = [...groups.values()].sort((a, b) => b.length - a.length);
    if (commonest) return commonest[0];
  }
  return USUAL_ENDPOINT;
}

function urlsIn(line) {
  try {
    const { url } = JSON.parse(line.trim()); // which also drops a BOM
    return typeof url === "string" ? [url] : [];
  } catch {
    return [];
  }
}

// JSON begins with an ASCII character or a BOM, so its first bytes give away its encoding.
function decode(bytes) {
  const view = new DataView(bytes.buffer), isStart = (code) => (code > 0 && code < 0x80) || code === 0xfeff;
  for (const isLittleEndian of bytes.length < 4 ? [] : [true, false]) {
    if (isStart(view.getUint32(0, isLittleEndian))) return decodeUtf32(view, isLittleEndian);
    if (isStart(view.getUint16(0, isLittleEndian))) {
      return new TextDecoder(isLittleEndian ? "utf-16le" : "utf-16be").decode(bytes);
    }
  }
  return new TextDecoder().decode(bytes);
}

// Browsers have no decoder for it. A url is ASCII, so any other character may become a space.
function decodeUtf32(view, isLittleEndian) {
  const codes = new Uint8Array(view.byteLength >> 2).map((_, at) => {
    const code = view.getUint32(4 * at, isLittleEndian);
    return code < 0x80 ? code : 0x20;
  });
  return new TextDecoder().decode(codes);
}

$("upload-form").addEventListener("submit", startBatch);
$("stop-upload").addEventListener("click", () => uploading.abort());
