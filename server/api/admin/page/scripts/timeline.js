// The timeline: a lane for each priority, and a track for each request. Its times count back from now, in ms.

const ROWS_PX = 350, ROW_PX = { least: 14, legible: 20, most: 32 };
const NAME_PX = { padding: 8, most: 150 }, ENDING_PX = 18;
const ENDINGS = { finished: "✓", refused: "⊘", cancelled: "✕", failed: "!", abandoned: "↩" };

let drawn = null; // the answer in the picture, which is older than `server` while the page is frozen
let isFrozen = false;

const windowMs = () => 1000 * $("window").value;

function draw() {
  drawn = server;
  drawFigures();
  drawTimeline();
}

// Polls go on, so that the badge stays true.
function freeze(on) {
  isFrozen = on && Boolean(drawn);
  document.body.classList.toggle("frozen", isFrozen);
  write($("freeze"), isFrozen ? "Resume" : "Freeze");
  write($("frozen"), isFrozen ? `Frozen at ${drawn.time}` : "");
  drawAxis();
}

function drawAxis() {
  const isLive = !drawn || !document.body.matches(".frozen, .stale");
  const ticks = [3, 2, 1].map((thirds) => `${(thirds * windowMs()) / 3000} s ${isLive ? "ago" : "before"}`);
  $("axis").replaceChildren(...[...ticks, isLive ? "now" : drawn.time].map((text) => element("span", "", text)));
}

function drawTimeline() {
  if (!drawn) return;
  const hadFocus = $("lanes").contains(document.activeElement), widthPx = $("axis").clientWidth;
  const newLane = () => $("lane").content.firstElementChild.cloneNode(true);
  const update = (node, lane) => drawLane(node, lane, widthPx);
  syncChildren($("lanes"), drawn.priorities, (lane) => `${lane.priority}`, newLane, update);
  fitRows();
  drawHandovers();
  $("left-out").hidden = !drawn.left_out;
  write($("left-out"), `Not drawn: ${plural(drawn.left_out, "more request")}.`);
  showSelection();
  // A request that changes lanes gets a new node.
  if (hadFocus && !$("lanes").contains(document.activeElement)) {
    (trackOf(keptId) ?? $("lanes")).focus({ preventScroll: true });
  }
}

function fitRows() {
  const plots = [...$("lanes").querySelectorAll(".plot")];
  const rows = plots.reduce((sum, plot) => sum + Math.max(1, plot.style.getPropertyValue("--rows")), 0);
  const isCrowded = rows * ROW_PX.legible > 2 * ROWS_PX;
  const rowPx = isCrowded ? ROW_PX.least : Math.max(ROW_PX.legible, Math.min(ROWS_PX / rows, ROW_PX.most));
  $("lanes").style.setProperty("--row", `${Math.floor(rowPx)}px`);
  $("lanes").classList.toggle("crowded", isCrowded);
}

// The moments at which a request lost a slot to a better one, which got it in the same step.
function handoversBetween(victim, taker) {
  if (taker.priority >= victim.priority) return [];
  const moments = (request, state) => spansOf(request).filter((span) => span.state.endsWith(state)).map((s) => s.from);
  return moments(victim, "preempted").filter((moment) => moments(taker, "running").includes(moment));
}

function drawHandovers() {
  const origin = $("chart").getBoundingClientRect(), plot = $("axis").getBoundingClientRect();
  const bottomOf = (request) => trackOf(request.id).getBoundingClientRect().bottom - origin.top;
  const requests = drawn.requests.filter(isInView), arrows = [];
  for (const victim of requests.filter(({ phases }) => phases.some((phase) => phase.state.endsWith("preempted")))) {
    const takers = new Map(requests.flatMap((taker) => handoversBetween(victim, taker).map((ms) => [ms, taker])));
    for (const [moment, taker] of takers) {
      if (moment >= windowMs()) continue;
      const arrow = document.createElementNS($("handovers").namespaceURI, "path");
      const x = Math.round(plot.left - origin.left + plot.width * (1 - moment / windowMs()));
      arrow.setAttribute("d", `M${x},${bottomOf(victim)} V${bottomOf(taker) + 1} m-4,6 l4,-6 l4,6`);
      arrows.push(arrow);
    }
  }
  $("handovers").replaceChildren(...arrows);
}

const isInView = (request) => (request.ended_ms_ago ?? 0) < windowMs();
const trackOf = (id) => $("lanes").querySelector(`.track[data-id="${CSS.escape(id)}"]`);

function drawLane(node, { priority, expected_wait_ms: waitMs, counts }, widthPx) {
  const present = Object.entries(counts).reverse().filter(([, number]) => number);
  write(node.querySelector("h3"), `Priority ${signed(priority)}`);
  write(node.querySelector(".wait"), `Expected wait ${waitMs === null ? "unknown" : duration(waitMs)}`);
  write(node.querySelector(".counts"), present.map(([state, n]) => `${count(n)}\xa0${spoken(state)}`).join(", "));
  const plot = node.querySelector(".plot");
  const requests = drawn.requests.filter((request) => request.priority === priority && isInView(request));
  const shapes = requests.map((request) => shapeOf(request, widthPx)), rows = packIntoRows(shapes, plot);
  plot.style.setProperty("--rows", rows.length);
  const newTrack = () => Object.assign(element("div", "track"), { role: "img", tabIndex: -1 });
  syncChildren(plot, shapes, (shape) => shape.request.id, newTrack, (track, shape) => {
    track.style.setProperty("--at", rows.findIndex((row) => row.includes(shape)));
    drawTrack(track, shape);
  });
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`;

// The room that a request takes in its lane, in pixels from the left. Its name goes into the first phase that it
// fits, or else beside the bar, or else over its start.
function shapeOf(request, widthPx) {
  const x = (ms) => widthPx * Math.max(0, 1 - ms / windowMs()), spans = spansOf(request);
  const start = x(spans[0].from), end = x(spans.at(-1).to) + ENDING_PX;
  const width = Math.min(Math.ceil(ruler.measureText(captionOf(request)).width) + NAME_PX.padding, NAME_PX.most);
  const home = spans.find(({ state, from, to }) => !state.endsWith("preempted") && x(to) - x(from) >= width);
  const beside = [start - width, end].find((left) => left >= 0 && left + width <= widthPx);
  const left = home ? x(home.from) : beside ?? start;
  const name = { offset: left - start, width, isOnBar: home?.state === "running" };
  return { request, name, left: Math.min(start, left), right: Math.max(end, left + width) };
}

// A request keeps the row that it was drawn in, so that the eye can follow it.
function packIntoRows(shapes, plot) {
  const fits = (shape, row = []) => row.every((other) => other.right <= shape.left || shape.right <= other.left);
  const before = new Map([...plot.children].map((track) => [track.dataset.id, +track.style.getPropertyValue("--at")]));
  const rows = [];
  for (const shape of shapes.toSorted((a, b) => before.has(b.request.id) - before.has(a.request.id))) {
    let at = before.get(shape.request.id) ?? 0;
    if (!fits(shape, rows[at])) at = 0;
    while (!fits(shape, rows[at])) at += 1;
    (rows[at] ??= []).push(shape);
  }
  return rows.filter(Boolean);
}

function spansOf({ phases, ended_ms_ago: ended }) {
  return phases.map(({ state, began_ms_ago: from }, index) => (
    { state, from, to: phases[index + 1]?.began_ms_ago ?? ended ?? 0 }
  ));
}

function drawTrack(track, { request, name }) {
  const spans = spansOf(request), start = Math.min(spans[0].from, windowMs()), end = spans.at(-1).to;
  const place = (node, from, to, left, whole) => Object.assign(node.style, {
    left: `${(100 * (left - from)) / whole}%`,
    width: `${(100 * (from - to)) / whole}%`,
  });
  place(track, start, end, windowMs(), windowMs());
  track.ariaLabel = `${nameOf(request)} (${request.id}): ${factsOf(request)}. ${breakdownOf(request)}`;
  const phases = spans.filter((span) => span.to < windowMs()).map(({ state, from, to }) => {
    const phase = element("div", `phase ${state}`);
    if (state.endsWith("preempted")) phase.append(element("span", "", spoken(state)));
    place(phase, Math.min(from, start), to, start, Math.max(start - end, 1));
    return phase;
  });
  const caption = element("bdi", name.isOnBar ? "name on-bar" : "name", captionOf(request));
  Object.assign(caption.style, { left: `${name.offset}px`, width: `${name.width}px` });
  track.replaceChildren(...phases, caption);
  if (request.outcome) track.append(element("span", `ending ${request.outcome}`, ENDINGS[request.outcome]));
}

// A batch's lines are named after it. Without an X-Request-Id, the name is the start of the id, like "cmpl-1cf8".
function nameOf({ id, request_id: label }) {
  const batch = batches.find((each) => each.id === label);
  if (batch) return batch.metadata?.description || `batch_…${label.slice(-4)}`; // all recent ids begin alike
  return label || id.replace(/([-_].{4}).*/, "$1");
}

const captionOf = (request) => nameOf(request) + (request.choices > 1 ? ` ×${request.choices}` : "");

function factsOf(request) {
  const facts = [
    `priority ${request.priority}`,
    request.key && `key ${request.key}`,
    request.choices > 1 && plural(request.choices, "choice"),
    `${duration(request.total_ms)} in all`,
    plural(request.completion_tokens, "token"),
    request.outcome ?? `now ${spoken(request.phases.at(-1).state)}`,
  ];
  return facts.filter(Boolean).join(", ");
}

// Where the time of a request, or of a reply's `scheduling`, went.
function breakdownOf({ phases_ms: phasesMs }) {
  const spent = Object.entries(phasesMs).filter(([, ms]) => Math.round(ms));
  return spent.map(([phase, ms]) => `${phase} ${duration(ms)}`).join(", ");
}

for (const [outcome, mark] of Object.entries(ENDINGS)) {
  $("legend").append(element("li", "", `${mark} ${outcome}`));
}
$("freeze").addEventListener("click", () => freeze(!isFrozen));
$("window").addEventListener("change", () => {
  freeze(false);
  drawTimeline();
  poll();
});
window.addEventListener("resize", drawTimeline);
