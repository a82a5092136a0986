// The four figures at the top, and their curves.

const RATE_OVER_MS = 2000, HISTORY_MS = 300_000;

let samples = [];

function remember(answer) {
  const at = performance.now(), tokens = answer.tokens_generated;
  if (tokens < samples.at(-1)?.tokens) samples = []; // a new server
  samples = samples.filter((sample) => at - sample.at < HISTORY_MS);
  const before = samples.findLast((sample) => at - sample.at >= RATE_OVER_MS) ?? samples[0];
  const throughput = before ? (1000 * (tokens - before.tokens)) / (at - before.at) : 0;
  samples.push({ at, tokens, throughput, slots: answer.running, waiting: answer.waiting, kv: answer.kv_usage });
}

function drawFigure(name, format, leastTop) {
  const last = samples.at(-1), shown = samples.filter((sample) => last.at - sample.at <= windowMs());
  const top = Math.max(leastTop, ...shown.map((sample) => sample[name]));
  const point = (sample) => `${100 - (100 * (last.at - sample.at)) / windowMs()},${98 - (94 * sample[name]) / top}`;
  write($(name).querySelector("p"), format(last[name]));
  $(name).querySelector("path").setAttribute("d", `M${shown.map(point).join(" ")}`);
}

function drawFigures() {
  drawFigure("slots", (running) => `${count(running)} of ${count(server.slots)}`, server.slots || 1);
  drawFigure("waiting", count, 1);
  drawFigure("kv", (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`, 1);
  drawFigure("throughput", count, 1);
}
