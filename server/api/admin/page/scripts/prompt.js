// Sends the prompt, streams its answer, and says how it was scheduled.

let sending = null, followFrame = null;
let exchange = null; // what is known of the latest prompt and its answer

function clearAnswer() {
  exchange = null;
  $("answer").replaceChildren();
  showError("prompt-error", null);
  showSummary();
}

async function send(event) {
  event.preventDefault();
  if (sending) return;
  const { signal } = (sending = new AbortController());
  clearAnswer();
  const mine = (exchange = {
    priority: +$("priority").value,
    bestPriority: server.scheduling_policy === "fcfs" ? 0 : server.best_priority,
    maxTokens: +$("max-tokens").value,
    victims: new Set(),
  });
  enableButtons();
  showSummary();
  try {
    await streamAnswer(mine, signal);
  } catch (error) {
    const result = mine.id ? "The answer is incomplete" : "There is no answer";
    mine.cut = `${result}: ${signal.aborted ? "you stopped it" : causeOf(error)}.`;
    if (!signal.aborted) showError("prompt-error", error);
  }
  sending = null;
  enableButtons();
  showSummary();
}

// It stays when the error is cleared, so it has to be true afterwards too.
function causeOf(error) {
  const cause = error instanceof Outage ? "the server was away" : "the request failed";
  return `${cause} at ${new Date().toLocaleTimeString()}`;
}

async function streamAnswer(mine, signal) {
  const prompt = $("prompt").value;
  const [path, input] = server.chat
    ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }] }]
    : ["v1/completions", { prompt }];
  const settings = { priority: mine.priority, max_tokens: mine.maxTokens, temperature: 0 };
  const body = { ...input, ...settings, stream: true, stream_options: { include_usage: true } };
  let finishReason;
  for await (const event of eventsOf(await call(path, { body, signal, label: "prompt" }))) {
    event.choices.forEach(appendToAnswer);
    finishReason ??= event.choices[0]?.finish_reason;
    if (mine.id && !event.scheduling && !event.usage) continue;
    mine.id = event.id;
    mine.scheduling ??= event.scheduling;
    if (event.usage && finishReason === "length") {
      const tokens = event.usage.completion_tokens;
      const limit = tokens < mine.maxTokens ? "the server's limit" : "Max tokens";
      mine.cut = `Cut off by ${limit}, after ${plural(tokens, "token")}.`;
    }
    showSummary();
  }
}

function appendToAnswer({ text, delta = {} }) {
  const box = $("answer"), reasoning = delta.reasoning ?? delta.reasoning_content;
  followInNextFrame(box);
  if (reasoning) box.append(element("span", "faint", reasoning));
  box.append(text ?? delta.content ?? "");
}

// Measuring the box for each token would lock up the page under a fast stream.
function followInNextFrame(box) {
  if (followFrame) return;
  const isAtEnd = box.scrollHeight - box.scrollTop < box.clientHeight + 30;
  followFrame = requestAnimationFrame(() => {
    followFrame = null;
    if (isAtEnd) box.scrollTop = box.scrollHeight;
  });
}

function showSummary() {
  $("answer").classList.toggle("cut", Boolean(exchange?.id && exchange.cut));
  if (!exchange) return write($("summary"), "");
  noteVictims(exchange);
  const { id, scheduling, victims, cut } = exchange;
  const sentences = [
    scheduling && `It took ${duration(scheduling.total_ms)}: ${breakdownOf(scheduling)}.`,
    sending && !scheduling && (id ? "Answering." : "Waiting for the first token."),
    scheduling && `First token in ${duration(scheduling.ttft_ms)}.`,
    priorityOf(exchange),
    victims.size && `It preempted ${[...victims].join(", ")}.`,
    scheduling?.preemptions && `It was preempted ${plural(scheduling.preemptions, "time")}.`,
    cut,
  ];
  write($("summary"), sentences.filter(Boolean).join(" "));
}

// The reply doesn't say whose slot it got. The timeline does, for as long as it holds both requests.
function noteVictims({ id, victims }) {
  const taker = server.requests.find((request) => request.id === id);
  for (const request of taker ? server.requests : []) {
    if (handoversBetween(request, taker).length) victims.add(nameOf(request));
  }
}

function priorityOf({ priority: asked, bestPriority, scheduling }) {
  const allowed = Math.max(asked, bestPriority), applied = scheduling?.priority ?? allowed;
  if (applied === asked) return scheduling && `Priority ${signed(applied)}.`;
  const reason = applied === allowed ? "this key may ask for no better" : "it was changed on the way";
  return `Priority ${signed(applied)}, not ${signed(asked)}: ${reason}.`;
}

$("prompt-form").addEventListener("submit", send);
$("stop").addEventListener("click", () => sending.abort());
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("send").click();
});
