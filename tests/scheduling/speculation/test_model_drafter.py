"""Drafts by a model. A step takes 10 ms here and 1 ms for each token, and the draft model a tenth of that."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import random_traffic as traffic
from simulation import MACHINE, Simulation, next_token

from headway.engine.runner.base import StepResults
from headway.engine.runner.drafting import DraftRunner
from headway.sampling.sampler import Sample
from headway.scheduling.cost import total_work
from headway.scheduling.limits import CacheCosts, DraftModelLimits
from headway.scheduling.sequence import PLACEHOLDER

DRAFT_MACHINE = (0.001, 1e-9, 0.0001, 1e-12, 1e-12)
PLAIN_STEP_S = 0.011
TEXT = list(range(1000, 1400))


class Interrupted(Exception):
    pass


class FakeDraftModel:
    """A runner whose slots and states hold their contexts. It fails on reading any that isn't its sequence's."""

    def __init__(self, simulation, right, sure):
        self._simulation, self._right, self._sure = simulation, right, sure
        self._cache, self.tokens = {}, 0

    def submit(self, plan, draws, scorings, between_layers):
        self._samples = {}
        for chunk in plan.chunks:
            size, known = self._simulation.limits.block_size, self._simulation.live[chunk.sequence_id].token_ids[:-1]
            slots = [(chunk.blocks[at // size], at % size) for at in range(chunk.end)]
            before = self._cache[slots[chunk.start - 1]] if chunk.start else []
            context = [*before, *chunk.token_ids]
            assert context[: len(known)] == known[: chunk.end]
            assert all(self._cache[slot] == context[: at + 1] for at, slot in enumerate(slots[: chunk.start]))
            self._cache |= {slots[at]: context[: at + 1] for at in range(chunk.start, chunk.end)}
            for _, state in chunk.saves:
                assert (self._cache[chunk.state] if chunk.start else []) == before
                assert state != chunk.state
                self._cache[state] = context
            self.tokens += len(chunk.token_ids)
            if chunk.samples:
                assert draws[chunk.sequence_id] == [context[len(known) :]]
                is_right = hash((*context, 7)) % 100 < 100 * self._right
                logprob = math.log(self._sure(is_right))
                self._samples[chunk.sequence_id] = [Sample((next_token(context) + (not is_right)) % 50, logprob)]
        between_layers()

    def collect(self):
        return StepResults(self._samples, [], defaultdict(float))


class Drafting(Simulation):
    """The draft model is `right` for such a share of its guesses, and abandons every so many steps midway."""

    def __init__(self, *, right=0.8, sure=lambda is_right: 0.7, abandons_every=0, context=10**6, states=0, **limits):
        self._draft_machine = limits.pop("draft_machine", DRAFT_MACHINE)
        draft_model = DraftModelLimits(self._draft_machine, context, 2 * bool(states), states, first_state_block=10**6)
        super().__init__(**{"draft_tokens": 8, "blocks": 400, "draft_model": draft_model} | limits)
        self.model = FakeDraftModel(self, right, sure)
        self._abandons_every, self.drafting_s, self.drafted_steps = abandons_every, [], 0

    def plan(self):
        plan = super().plan()
        if not plan.drafting:
            return plan
        self.expected_s, began_s = plan.expected_s, self.now_s
        self.drafted_steps += 1
        self._run(replace(plan, chunks=()))
        passes = iter(range(3 if self._abandons_every and self.drafted_steps % self._abandons_every == 0 else 10**6))

        def check():
            if next(passes, None) is None:
                raise Interrupted

        try:
            drafted = DraftRunner(self.model).run(plan.drafting, lambda _, guesses: guesses, check)
        except Interrupted:
            self.in_flight.pop()
            self.scheduler.abandon()
            return self.plan()
        self.drafting_s.append(sum(map(math.prod, zip(total_work(drafted.passes), self._draft_machine, strict=True))))
        self.now_s += self.drafting_s[-1]
        self.in_flight[-1] = plan = self.scheduler.fill_drafts(drafted, began_s, self.now_s)
        assert not any(PLACEHOLDER in chunk.token_ids for chunk in plan.chunks)
        return plan

    def speedup(self, tokens):
        self.drain()
        assert self.outputs == self.expected
        return tokens * PLAIN_STEP_S / self.now_s

    def longest_step_s(self, steps):
        durations_s = []
        for _ in range(steps):
            began_s = self.now_s
            self.step()
            durations_s.append(self.now_s - began_s)
        return max(durations_s)


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_gets_the_tokens_of_lone_runs_and_the_draft_reads_only_its_own_kv(monkeypatch, seed):
    def check(simulation, before, plan):
        assert plan.tokens <= simulation.limits.step_tokens
        assert not any(chunk.drafted for chunk in plan.chunks) or list(simulation.in_flight) == [plan]

    monkeypatch.setattr(traffic, "Simulation", Drafting)
    cache = (CacheCosts(), CacheCosts(state_blocks=1), CacheCosts(windows=(5,)))[seed % 3]
    settings = {"abandons_every": 4, "states": seed // 6 % 2 * 2, "context": 30, "cache": cache, "draft_tokens": 4}
    sizes = {"blocks": 40 if seed < 12 else 20, "block_size": 4, "step_tokens": 12}
    simulation = traffic.random_traffic(seed, check, **settings, **sizes)
    assert all(simulation.outputs[each.id] == simulation.expected[each.id] for each in simulation.finished)
    assert simulation.scheduler.load.accepted > 0
    assert simulation.scheduler.load.kv_usage == 0
    drafter = simulation.scheduler._drafter
    assert drafter._cache._progress == drafter._cache._states == drafter._acceptance._own == {}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("states", [0, 1])
def test_good_draft_model_makes_an_answer_much_faster(overlap, states):
    simulation = Drafting(overlap=overlap, states=states)
    simulation.add(5, 300)
    assert simulation.speedup(300) > 1.6


@pytest.mark.parametrize("settings", [{"right": 0}, {"draft_machine": (0.01, 1e-9, 0.001, 1e-12, 1e-12)}])
def test_draft_model_that_is_wrong_or_slow_is_hardly_used(settings):
    simulation = Drafting(slots=1, **settings)
    for _ in range(5):
        simulation.add(5, 200)
    assert simulation.speedup(1000) > 0.97


def test_drafts_are_tried_again_after_they_have_stopped():
    simulation = Drafting(right=0, slots=1)
    simulation.add(5, 300)
    simulation.drain()
    simulation.model._right, accepted = 0.9, simulation.scheduler.load.accepted
    for _ in range(5):
        simulation.add(5, 300)
    simulation.drain()
    assert simulation.scheduler.load.accepted - accepted > 500


def test_guesses_of_which_the_model_is_unsure_are_not_checked():
    simulation = Drafting(right=0.7, sure=lambda is_right: 0.95 if is_right else 0.3)
    simulation.add(5, 300)
    simulation.drain()
    assert simulation.scheduler.load.accepted > 0.9 * simulation.scheduler.load.drafted > 100


def test_batch_that_is_bound_by_arithmetic_gets_no_drafts():
    simulation = Drafting(slots=32, blocks=1000)
    for _ in range(32):
        simulation.add(2, 60)
    simulation.run_until(1.5)
    assert (len(simulation.live), simulation.model.tokens) == (32, 0)


@pytest.mark.parametrize("priority", [0, 1])
def test_draft_model_rests_while_any_prompt_is_computed(priority):
    simulation = Drafting(step_tokens=20)
    simulation.add(5, 300)
    simulation.run_until(0.3)
    tokens, prompt = simulation.model.tokens, simulation.add(100, priority=priority)
    while not simulation.outputs[prompt.id]:
        simulation.step()
    assert simulation.model.tokens == tokens > 0


@pytest.mark.parametrize(
    ("limits", "settings", "longest_s"),
    [({"max_step_s": 0.0235}, {"streamed": True}, 0.0235), ({}, {"gap_s": 0.02}, 0.018)],
    ids=["max_step_s", "target"],
)
def test_catching_up_and_guessing_stay_within_the_step_s_limits(limits, settings, longest_s):
    simulation = Drafting(right=1, step_tokens=400, **limits)
    simulation.add(400, 600, **settings)
    simulation.step()
    assert simulation.longest_step_s(30) <= longest_s + 1e-6
    assert simulation.scheduler.load.accepted > 20


def test_neighbour_loses_at_most_a_fifth_to_another_s_catching_up():
    simulation = Drafting(step_tokens=400)
    simulation.add(5, 600)
    simulation.run_until(0.3)
    simulation.add(300, 600)
    simulation.step()
    assert 1.1 * 0.012 < simulation.longest_step_s(10) <= 1.2 * 0.012 + 1e-6


@pytest.mark.parametrize(("output_length", "catches_up"), [(5, False), (100, True)])
def test_long_prompt_is_caught_up_on_only_for_a_long_answer(output_length, catches_up):
    simulation = Drafting()
    simulation.add(400, output_length)
    simulation.drain()
    assert (simulation.model.tokens > 400) if catches_up else (simulation.model.tokens == 0)


def test_next_turn_finds_the_draft_model_s_kv_in_the_prefix_cache():
    simulation, tokens = Drafting(), Counter()
    for turn, length in enumerate((300, 310)):
        before = simulation.model.tokens
        simulation.add(length, 40, prefix=TEXT, scope=b"chat")
        simulation.drain()
        tokens[turn] = simulation.model.tokens - before
    assert 0 < tokens[1] < 150 < 300 < tokens[0]


def test_step_s_expected_time_covers_the_draft_model_s():
    simulation = Drafting(right=1, sure=lambda _: 1)
    simulation.add(50, 300)
    simulation.step()
    for _ in range(5):
        began_s = simulation.now_s
        simulation.step()
        assert simulation.now_s - began_s == pytest.approx(simulation.expected_s, rel=0.01)
    assert simulation.cost.weights == MACHINE


def test_no_guess_lies_beyond_the_draft_model_s_context():
    simulation = Drafting(right=1, context=30)
    simulation.add(5, 100)
    simulation.drain()
    assert 15 < simulation.scheduler.load.accepted <= 25
