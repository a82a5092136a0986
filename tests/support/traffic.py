"""Random requests, and ways to run them through an engine's core."""

import dataclasses
import math
import random
from collections import Counter
from unittest.mock import patch

import msgspec
from checkpoints import VOCAB_SIZE

from headway import SamplingParams
from headway.engine.core.startup.profiler import Profiler
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.drafting import WithVocabulary
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.mtp import MtpHead
from headway.scheduling.cost import StepCost
from headway.scheduling.scheduler import Scheduler
from headway_kernels.cpu import backend as cpu_backend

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
        requests.append(
            EngineCoreRequest(number, prompt, len(prompt), max_length, stops, params, number, priority, number)
        )
    return requests


def related_requests(rng, count):
    """Their prompts begin alike, in two scopes, and their answers use so few tokens that they repeat themselves."""
    system, few = rng.choices(range(VOCAB_SIZE), k=40), rng.sample(range(VOCAB_SIZE), 2)
    requests = []
    for request in random_requests(rng, count, longest_prompt=6):
        prompt = system[: rng.randint(16, 40)] + request.token_ids
        lengths = {"prompt_length": len(prompt), "max_length": len(prompt) + rng.randint(20, 45)}
        params = dataclasses.replace(request.params, logit_bias={few[0]: 30, few[1]: 26})
        scope = rng.choice([b"a", b"b"])
        requests.append(msgspec.structs.replace(request, token_ids=prompt, params=params, cache_scope=scope, **lengths))
    return requests


def run_alone(core, request):
    core.add(msgspec.structs.replace(request, cache_scope=None))
    samples = []
    while core.has_work:
        samples += [token.sample for token in core.step().tokens]
    return samples


class Interrupter:
    """A step's callbacks, which claim at random that something more urgent has come."""

    def __init__(self, rng, rate):
        self._rng, self._rate, self.reports = rng, rate, []

    def send(self, report):
        self.reports.append(report)

    def note_started(self, ids):
        pass

    def has_arrival_better_than(self, priority, left_s):
        return self._rate and self._rng.random() < self._rate


def run_crowded(core, requests, rng, abort_rate, arrival_rate=0.2, interrupt_rate=0):
    """Returns each request's samples, the aborted ids, and the last load."""
    samples, aborted, to_add = {}, set(), list(requests)
    while to_add or core.has_work:
        if to_add and rng.random() < arrival_rate:
            samples[to_add[0].request_id] = []
            core.add(to_add.pop(0))
        if samples and rng.random() < abort_rate:
            aborted.add(victim := rng.choice(list(samples)))
            core.abort(victim)
        callbacks = Interrupter(rng, interrupt_rate)
        report = core.step(callbacks)
        for token in (token for each in (*callbacks.reports, report) for token in each.tokens):
            samples[token.request_id].append(token.sample)
    return samples, aborted, report.load


def watch_shortcuts(monkeypatch):
    """Counts the tokens that came from the cache, that were drafted, and that were accepted from drafts."""
    counts, commit = Counter(), Scheduler.commit
    # Else the clock would decide what is worth drafting, and which steps give way.
    monkeypatch.setattr(Profiler, "measure_step_cost", lambda *_: StepCost([1e-2, 1e-5, 1e-4, 1e-9, 1e-9]))
    monkeypatch.setattr(StepCost, "learn", lambda *_: None)
    monkeypatch.setattr("headway.scheduling.scheduler._learn_sampling_cost", lambda *_: None)
    monkeypatch.setattr(cpu_backend, "CHECK_EVERY_S", cpu_backend.CHECK_EVERY_S and math.inf)  # 0 needs no clock

    def counting(scheduler, sampled, *rest, **options):
        accepted = commit(scheduler, sampled, *rest, **options)
        counts["drafted"] += sum(len(token_ids) - 1 for token_ids in sampled.values())
        counts["accepted"] += sum(index > 0 for _, index, _ in accepted)
        counts["cached"] += sum(sequence.cached_tokens for sequence, _, reason in accepted if reason)
        return accepted

    monkeypatch.setattr(Scheduler, "commit", counting)
    return counts


def watch_draft_model(monkeypatch):
    """The same, with a draft model that is taken to cost a twentieth. All caches start out full of NaNs."""
    counts, allocate = watch_shortcuts(monkeypatch), KVCache.__init__

    def cost(profiler, _):
        share = 0.05 if isinstance(profiler._runner._model, WithVocabulary | MtpHead) else 1
        return StepCost([share * each for each in (1e-2, 1e-5, 1e-4, 1e-9, 1e-9)])

    def poisoned(cache, *arguments):
        allocate(cache, *arguments)
        cache.memory[:, : cache.scratch_block] = 255

    monkeypatch.setattr(Profiler, "measure_step_cost", cost)
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    monkeypatch.setattr(KVCache, "__init__", poisoned)
    return counts


def assert_crowd_gets_lone_answers(plain, crowded, count):
    """With related requests, aborts and abandoned steps. Returns the last load."""
    rng = random.Random(5)
    requests = related_requests(rng, count)
    with patch.object(cpu_backend, "CHECK_EVERY_S", math.inf):  # else the clock would decide which steps give way
        samples, aborted, load = run_crowded(crowded, requests, rng, abort_rate=0.02, interrupt_rate=0.02)
    for request in requests:
        expected, actual = run_alone(plain, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)
    assert load.kv_usage == 0
    return load


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given[1:]) or method(*given, **named))
    return calls
