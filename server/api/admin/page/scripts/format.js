// Numbers, times and states as the page words them.

const count = (number) => Math.round(number).toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const spoken = (state) => state.replace("_", " ");
const signed = (number) => `${number}`.replace("-", "−");

// On the browser's clock, and with the date unless it is today's.
function clockTime(unixS) {
  const moment = new Date(1000 * unixS), isToday = moment.toDateString() === new Date().toDateString();
  return moment.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 100_000) return `${+(ms / 1000).toFixed(ms < 10_000 ? 1 : 0)} s`;
  return ms < 6e6 ? `${count(ms / 60_000)} min` : `${count(ms / 3.6e6)} h`;
}
