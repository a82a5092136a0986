"""An encoder's inputs: each is whole in one step, takes no KV, and ends without a token."""

import itertools

import pytest
from simulation import MACHINE

from headway.scheduling.cost import StepCost
from headway.scheduling.limits import CacheCosts, Limits
from headway.scheduling.scheduler import Scheduler
from headway.scheduling.sequence import Sequence


class Encoder:
    def __init__(self, **limits):
        kind = {"cache": CacheCosts(keeps_all=False), "pools": True, "whole_prompts": True}
        self.scheduler = Scheduler(Limits(8, 100, 0, 16, **kind, **limits), StepCost(MACHINE))
        self.now_s, self._ids = 0, itertools.count()

    def add(self, length, priority=0):
        sequence = Sequence(next(self._ids), priority, self.now_s, [7] * length, length, length + 1, cache_scope=b"")
        self.scheduler.add(sequence)
        return sequence.id

    def step(self):
        """Returns the ids that it has ended."""
        plan = self.scheduler.schedule(self.now_s)
        self.now_s += plan.expected_s
        ended = [sequence.id for sequence, _, _ in self.scheduler.commit({}, self.now_s)]
        assert ended == plan.sequence_ids
        return ended


@pytest.mark.parametrize(
    ("lengths", "steps"),
    [([40, 40, 40], [[0, 1], [2]]), ([10, 300, 10], [[0], [1], [2]]), ([1] * 9, [[*range(8)], [8]])],
)
def test_inputs_fill_steps_in_their_order_and_none_is_split(lengths, steps):
    encoder = Encoder()
    for length in lengths:
        encoder.add(length)
    assert [encoder.step() for _ in steps] == steps
    assert (encoder.scheduler.has_work, encoder.scheduler.load.kv_usage) == (False, 0)


def test_query_overtakes_an_abandoned_step_and_runs_alone():
    encoder = Encoder()
    bulk = [encoder.add(10, priority=5) for _ in range(2048)]
    encoder.scheduler.schedule(0)
    encoder.scheduler.abandon()
    query = encoder.add(5)
    assert (encoder.step(), encoder.step()) == ([query], bulk[:8])


def test_starved_input_runs_whole_though_its_share_is_smaller():
    encoder = Encoder(max_starvation_s=1, starvation_share=0.05)
    bulk, ended = {encoder.add(60, priority=5) for _ in range(50)}, []
    while encoder.now_s < 20:
        if len(encoder.scheduler.sequences.keys() - bulk) < 2:
            encoder.add(60)
        ended += encoder.step()
    assert 0.03 < len(bulk.intersection(ended)) / len(ended) < 0.06
