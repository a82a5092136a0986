// Selecting a request, and its details. They follow ids, because nodes come and go with each poll.

let selectedId = null; // whose details are shown
let keptId = null; // chosen by a click or a key: the details return to it when the pointer leaves another
let pointedId = null; // under the pointer when it last moved

const idAt = (event) => event.target.closest(".track")?.dataset.id ?? null;

function select(id) {
  selectedId = id;
  showSelection();
}

function keep(id) {
  if (id) select((keptId = id));
}

function clearSelection() {
  select((keptId = null));
  for (const id of ["details-name", "details-id", "details-facts", "details-phases"]) write($(id), "");
}

// Only a pointer that moves selects. Requests that drift under one at rest don't.
function point(event) {
  if (event.pointerType === "touch" || idAt(event) === pointedId) return;
  pointedId = idAt(event);
  select(pointedId ?? keptId ?? selectedId);
}

function showSelection() {
  const tracks = [...$("lanes").querySelectorAll(".track")], tabStop = trackOf(keptId) ?? tracks[0];
  for (const track of tracks) {
    track.classList.toggle("selected", track.dataset.id === selectedId);
    track.tabIndex = track === tabStop ? 0 : -1;
  }
  $("details-bar").classList.toggle("open", selectedId !== null);
  if (selectedId === null) return;
  const request = drawn.requests.find(({ id }) => id === selectedId);
  if ($("details-id").textContent !== selectedId) write($("copy-id"), "Copy id");
  write($("details-id"), selectedId);
  write($("details-name"), request ? nameOf(request) : "A request");
  write($("details-facts"), request ? factsOf(request) : "no longer in the timeline");
  $("details-phases").replaceChildren(...(request ? phaseMeters(request) : []));
}

function phaseMeters({ phases_ms: phasesMs, total_ms: totalMs }) {
  return Object.entries(phasesMs).map(([phase, ms]) => {
    const meter = element("span", "", `${phase} ${duration(ms)} `);
    meter.style.setProperty("--share", `${(100 * ms) / (totalMs || 1)}%`);
    meter.append(element("i", ""));
    return meter;
  });
}

// The timeline takes keys while it has the focus, or the pointer is on a request and no field wants them.
function steer(event) {
  const isPointing = pointedId !== null && !event.target.matches("input, select, textarea");
  if (event.key === "Escape") return clearSelection();
  if (event.altKey || !(isPointing || $("lanes").contains(event.target))) return;
  const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const tracks = [...$("lanes").querySelectorAll(".track")], at = tracks.indexOf(trackOf(selectedId));
  const next = tracks[at < 0 ? 0 : at + step];
  next?.focus();
  keep(next?.dataset.id);
}

async function copyId() {
  try {
    await navigator.clipboard.writeText(selectedId);
  } catch { // over plain HTTP, only localhost has that API
    getSelection().selectAllChildren($("details-id"));
    if (!document.execCommand("copy")) return;
  }
  write($("copy-id"), "Copied");
}

document.addEventListener("pointermove", point);
document.addEventListener("keydown", steer);
for (const type of ["focusin", "click"]) $("lanes").addEventListener(type, (event) => keep(idAt(event)));
$("copy-id").addEventListener("click", copyId);
$("close-details").addEventListener("click", clearSelection);
