"""Drives the scheduler with a fake runner, whose tokens are right only if the plans handle the KV cache rightly."""

from collections import deque

from headway.scheduling.scheduler import Limits, Scheduler
from headway.scheduling.sequence import PLACEHOLDER, Sequence


def next_token(context):
    return hash(tuple(context)) % 50


def lone_run(prompt, max_length, stop_token_ids):
    tokens = list(prompt)
    while len(tokens) == len(prompt) or (len(tokens) < max_length and tokens[-1] not in stop_token_ids):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Simulation:
    def __init__(self, *, slots=2, step_tokens=100, blocks=100, block_size=4, overlap=False, **limits):
        self.limits = Limits(slots, step_tokens, blocks, block_size, **limits)
        self.scheduler = Scheduler(self.limits)
        self.overlap = overlap
        self.live = {}
        self.outputs = {}
        self.expected = {}
        self.finished = []
        self.in_flight = deque()
        self._cache = {}
        self._sampled = {}

    def add(self, prompt_length=3, output_length=100, priority=0, arrival_s=None, stop_token_ids=()):
        number = len(self.outputs)
        prompt = [100 + number + position for position in range(prompt_length)]
        arrival_s = number if arrival_s is None else arrival_s
        max_length = prompt_length + output_length
        sequence = Sequence(number, priority, arrival_s, list(prompt), max_length, frozenset(stop_token_ids))
        self.scheduler.add(sequence)
        self.live[number], self.outputs[number] = sequence, []
        self.expected[number] = lone_run(prompt, max_length, stop_token_ids)
        return sequence

    def abort(self, sequence):
        self.scheduler.remove(sequence.id)
        del self.live[sequence.id]

    def plan(self):
        if plan := self.scheduler.schedule(now_s=0):
            self.in_flight.append(plan)
        return plan

    def finish(self, plan):
        if len(self.in_flight) > (1 if plan and self.overlap else 0):
            oldest = self.in_flight.popleft()
            for sequence, reason in self.scheduler.commit(oldest, self._run(oldest)):
                self.outputs[sequence.id].append(self._sampled[sequence.id])
                if reason:
                    self.finished.append(self.live.pop(sequence.id))

    def step(self):
        """Run a step, and return how many tokens each sequence had in it."""
        plan = self.plan()
        self.finish(plan)
        return {chunk.sequence_id: len(chunk.token_ids) for chunk in plan.chunks}

    def drain(self):
        for _ in range(100_000):
            if not (self.live or self.in_flight):
                return
            self.step()
        raise AssertionError("the work never ended")

    def _run(self, plan):
        sampled = {}
        for transfer in plan.transfers:
            source, target = transfer.block, f"host {transfer.host_block}"
            source, target = (source, target) if transfer.to_host else (target, source)
            for offset in range(self.limits.block_size):
                self._cache[target, offset] = self._cache.get((source, offset))
        for chunk in plan.chunks:
            slots = [(block, offset) for block in chunk.blocks for offset in range(self.limits.block_size)]
            for position, token in enumerate(chunk.token_ids, chunk.start):
                self._cache[slots[position]] = self._sampled[chunk.sequence_id] if token == PLACEHOLDER else token
            if chunk.samples:
                sampled[chunk.sequence_id] = next_token(self._cache[slot] for slot in slots[: chunk.end])
        self._sampled = sampled
        return sampled
