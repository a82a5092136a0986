"""Drafts by prompt lookup. A step takes 10 ms here, and 1 ms for each token."""

import itertools
import random

import pytest
import simulation as simulator
from simulation import ECHO, Simulation

from headway.scheduling.sequence import Tenant
from headway.scheduling.speculation import prompt_lookup
from headway.scheduling.speculation.prompt_lookup import PromptLookup


@pytest.fixture
def endless_echo(monkeypatch):
    """Every sequence counts from 0 to 4, over and over."""
    monkeypatch.setattr(simulator, "next_token", lambda context: (list(context)[-1] + 1) % 5)


def warm_stream(simulation, output_length=300, **settings):
    """One whose guesses have all been right for a while."""
    sequence = simulation.add(10, output_length, prefix=[0, 1, 2, 3, 4] * 2, **settings)
    while len(simulation.outputs[sequence.id]) < 50:
        simulation.step()
    return sequence


def guesses(lookup, count):
    return [token_id for token_id, _ in itertools.islice(lookup.guesses(), count)]


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([7], []),
        ([1, 2, 3, 4, 2], []),
        ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1, 2, 4]),
        ([8, 9, 1, 2, 3, 1, 2, 4, 8, 9, 1, 2], [3, 1, 2, 4]),
        ([5, 5, 5], [5, 5, 5, 5]),
    ],
    ids=["one token", "no match", "latest", "longest", "past the end"],
)
def test_guess_is_what_followed_the_longest_and_then_latest_match(token_ids, expected):
    assert guesses(PromptLookup(list(token_ids), (4, 2)), 4) == expected


def test_lookup_keeps_to_a_long_match_where_its_end_also_occurs_later():
    passage = [1, 2, 3, 4, 5, 6, 7]
    lookup = PromptLookup([*passage, 0, 3, 4, 5, 6, 9], (4, 2))
    for token_id in passage[:-1]:
        lookup.append(token_id)
    assert guesses(lookup, 1) == [7]


@pytest.mark.parametrize("overlap", [False, True])
def test_repetitive_answer_takes_far_fewer_steps_and_is_the_same(overlap):
    simulation = Simulation(draft_tokens=8, overlap=overlap)
    simulation.add(5, 300, prefix=[ECHO])
    simulation.drain()
    assert simulation.outputs == simulation.expected
    assert simulation.now_s < 300 * 0.011 / 1.8


def test_answer_whose_matches_mislead_gets_hardly_any_drafts(monkeypatch):
    monkeypatch.setattr(simulator, "next_token", lambda context: random.Random(len(list(context))).randrange(12))
    simulation = Simulation(draft_tokens=8)
    simulation.add(5, 300)
    simulation.drain()
    assert simulation.now_s < 1.01 * 300 * 0.011


@pytest.mark.usefixtures("endless_echo")
class TestWithPerfectGuesses:
    @pytest.mark.parametrize(
        ("limits", "settings", "tokens"),
        [
            ({}, {}, 9),
            ({"step_tokens": 4}, {}, 4),
            ({"max_step_s": 0.0235, "draft_tokens": 30}, {"streamed": True}, 13),
            ({}, {"gap_s": 0.015}, 3),
        ],
        ids=["draft_tokens", "step_tokens", "max_step_s", "target"],
    )
    def test_draft_stays_within_the_step_s_limits(self, limits, settings, tokens):
        simulation = Simulation(**{"draft_tokens": 8} | limits)
        stream = warm_stream(simulation, **settings)
        assert simulation.step() == {stream.id: tokens}

    @pytest.mark.parametrize("priority", [0, 1])
    def test_nothing_is_drafted_beside_a_prompt(self, priority):
        simulation = Simulation(draft_tokens=8)
        stream = warm_stream(simulation)
        prompt = simulation.add(5, priority=priority)
        assert simulation.step() == {stream.id: 1, prompt.id: 5}

    @pytest.mark.parametrize("priority", [0, 1])
    def test_neighbour_without_a_draft_loses_at_most_a_fifth(self, priority):
        simulation = Simulation(draft_tokens=64, blocks=200)
        stream = warm_stream(simulation)
        neighbour = simulation.add(priority=priority)
        simulation.step()
        assert simulation.step() == {stream.id: 3, neighbour.id: 1}

    def test_worse_priority_does_not_lengthen_a_better_one_s_step(self):
        simulation = Simulation(draft_tokens=8, blocks=200)
        worse, better = warm_stream(simulation, priority=1), warm_stream(simulation)
        assert simulation.step() == {better.id: 3, worse.id: 1}

    def test_draft_takes_only_free_blocks(self):
        simulation = Simulation(draft_tokens=8, blocks=100)
        paused = simulation.add(4 * 80, 2, priority=1)
        simulation.run_until(0.3)
        simulation.scheduler.set_paused(paused.id, True)
        stream = warm_stream(simulation)
        while simulation.scheduler.load.kv_usage < 1:
            simulation.step()
        assert paused.blocks
        assert len(stream.blocks) == 20

    def test_blocks_of_a_draft_that_did_not_count_are_free_again(self):
        simulation = Simulation(draft_tokens=8)
        warm_stream(simulation)
        usage = simulation.scheduler.load.kv_usage
        simulation.plan()
        simulation.abandon()
        assert simulation.scheduler.load.kv_usage <= usage + 0.011

    @pytest.mark.parametrize("output_length", range(60, 69))
    def test_answer_ends_at_its_length_in_mid_draft(self, output_length):
        simulation = Simulation(draft_tokens=8)
        warm_stream(simulation, output_length)
        simulation.drain()
        assert simulation.outputs == simulation.expected

    def test_answer_ends_at_a_stop_token_in_mid_draft(self):
        simulation = Simulation(draft_tokens=8)
        stream = warm_stream(simulation)
        so_far = len(stream.token_ids)
        stream.stop_token_ids = frozenset([(stream.token_ids[-1] + 3) % 5])
        assert simulation.step() == {stream.id: 9}
        assert (simulation.finished, len(stream.token_ids)) == ([stream], so_far + 3)


def test_tenant_is_charged_for_accepted_tokens_alone():
    simulation = Simulation(draft_tokens=8)
    stream = simulation.add(5, 300, prefix=[ECHO], tenant=Tenant("a"))
    simulation.run_until(0.5)
    assert simulation.scheduler.ranking.queue_of[stream].served == stream.computed < simulation.tokens_computed


def test_lookups_go_with_their_sequences(endless_echo):
    simulation = Simulation(draft_tokens=8)
    simulation.add()
    aborted = simulation.add()
    simulation.run_until(0.1)
    assert len(simulation.scheduler._drafter._lookups) == 2
    simulation.abort(aborted)
    simulation.drain()
    assert not simulation.scheduler._drafter._lookups


@pytest.mark.parametrize(("ngrams", "tokens"), [((1,), 2), ((4, 2), 1)])
def test_only_matches_of_the_given_lengths_give_drafts(monkeypatch, ngrams, tokens):
    """Every other token is 7, and the rest never repeat."""
    monkeypatch.setattr(simulator, "next_token", lambda context: 7 if len(list(context)) % 2 else 1000 + len(context))
    monkeypatch.setattr(prompt_lookup, "USUAL_CHANCES", (0.9,))
    monkeypatch.setattr(prompt_lookup, "ADAPTATION", 0)
    simulation = Simulation(draft_tokens=1, ngrams=ngrams)
    sequence = simulation.add(3)
    assert max([simulation.step()[sequence.id] for _ in range(20)][1:]) == tokens
