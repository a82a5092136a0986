"""Random requests, and ways to run them through an engine's core."""

from checkpoints import VOCAB_SIZE

from headway import SamplingParams
from headway.engine.messages import Add

TINY_TOKEN_BYTES = 2 * 2 * 2 * 32 * 2
STYLES = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9},
    {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
]


def random_requests(rng, count, longest_prompt=50):
    requests = []
    for number in range(count):
        prompt = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, longest_prompt))
        params = SamplingParams(logprobs=3, **STYLES[number % 3])
        stops = frozenset(rng.sample(range(VOCAB_SIZE), 4))
        max_length = len(prompt) + rng.randint(8, 40)
        priority = rng.randint(0, 2) - number  # later ones are mostly more urgent
        requests.append(Add(number, prompt, len(prompt), max_length, stops, params, number, priority, number))
    return requests


def run_alone(core, request):
    core.add(request)
    samples = []
    while core.has_work:
        samples += [token.sample for token in core.step().tokens]
    return samples


def run_crowded(core, requests, rng, abort_rate, arrival_rate=0.2):
    """Returns each request's samples, the aborted ids, and the last load."""
    samples, aborted, to_add = {}, set(), list(requests)
    while to_add or core.has_work:
        if to_add and rng.random() < arrival_rate:
            samples[to_add[0].request_id] = []
            core.add(to_add.pop(0))
        if samples and rng.random() < abort_rate:
            aborted.add(victim := rng.choice(list(samples)))
            core.abort(victim)
        report = core.step()
        for token in report.tokens:
            samples[token.request_id].append(token.sample)
    return samples, aborted, report.load


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments[1:]) or method(*arguments))
    return calls
