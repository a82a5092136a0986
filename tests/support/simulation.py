"""Drives the scheduler with a fake clock and a fake runner, whose tokens are right only if the KV cache is."""

import itertools
from collections import Counter, deque
from dataclasses import replace
from operator import mul

from headway.scheduling.cost import StepCost, work_of
from headway.scheduling.limits import Limits
from headway.scheduling.scheduler import Scheduler
from headway.scheduling.sequence import PLACEHOLDER, Sequence, Tenant
from headway.scheduling.targets import Targets

MACHINE = (0.010, 0.0, 0.001, 0.0, 0.0)  # a step takes 10 ms, and 1 ms for each token
ECHO, PERIOD = 99, 3


def next_token(context):
    """Below 50. A sequence that begins with `ECHO` mostly repeats itself, which suits drafts."""
    context = tuple(context)
    noise = hash(context)
    return context[-PERIOD] % 50 if context[0] == ECHO and len(context) > PERIOD and noise % 13 else noise % 50


def lone_run(prompt, max_length, stop_token_ids):
    tokens = list(prompt)
    while len(tokens) == len(prompt) or (len(tokens) < max_length and tokens[-1] not in stop_token_ids):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Simulation:
    def __init__(self, *, slots=2, step_tokens=100, blocks=100, block_size=4, overlap=False, machine=MACHINE, **limits):
        self.limits = Limits(slots, step_tokens, blocks, block_size, **limits)
        self.cost = StepCost(machine)
        self.scheduler = Scheduler(self.limits, self.cost)
        self.machine = machine
        self.overlap = overlap
        self.now_s = 0.0
        self.live = {}
        self.outputs = {}
        self.expected = {}
        self.releases_s = {}
        self.finished = []
        self.in_flight = deque()
        self.tokens_computed = 0
        # Whether the KV before each chunk is compared with its sequence's tokens:
        self.checks_reads = self.limits.cache.needs_checkpoints
        self.sampling_s = {}  # what a chunk costs besides the model, by sequence id
        self._ids = itertools.count()
        self._cache = {}
        self._sampled = {}

    def add(
        self,
        prompt_length=3,
        output_length=100,
        priority=0,
        arrival_s=None,
        stops=(),
        tenant=Tenant(),
        prefix=(),
        scope=None,
        lora_id=0,
        generation_prompt_tokens=0,
        **targets,
    ):
        """The prompt begins with as much of `prefix` as fits, and goes on like no other."""
        number = next(self._ids)
        prompt = [*prefix, *range(100 + number, 100 + number + prompt_length)][:prompt_length]
        arrival_s = self.now_s if arrival_s is None else arrival_s
        max_length = prompt_length + output_length
        lengths, targets = (prompt_length, max_length), Targets(**targets)
        settings = frozenset(stops), targets, tenant, scope, lora_id, generation_prompt_tokens
        sequence = Sequence(number, priority, arrival_s, list(prompt), *lengths, *settings)
        self.scheduler.add(sequence)
        self.live[number], self.outputs[number], self.releases_s[number] = sequence, [], []
        self.expected[number] = lone_run(prompt, max_length, stops)
        return sequence

    def abort(self, sequence):
        self.scheduler.remove(sequence.id)
        del self.live[sequence.id]

    def plan(self):
        if plan := self.scheduler.schedule(self.now_s):
            self.in_flight.append(plan)
        return plan

    def finish(self, plan, leaving=0):
        while len(self.in_flight) > (1 if plan and plan.may_overlap and self.overlap else leaving):
            oldest = self.in_flight.popleft()
            sampling_s = {each.sequence_id: self.sampling_s.get(each.sequence_id, 0) for each in oldest.chunks}
            self.now_s += self.seconds_for(oldest) + sum(sampling_s.values())
            self.tokens_computed += sum(len(chunk.token_ids) for chunk in oldest.chunks)
            for sequence, index, reason in self.scheduler.commit(self._run(oldest), self.now_s, sampling_s):
                self.outputs[sequence.id].append(self._sampled[sequence.id][index])
                self.releases_s[sequence.id].append(sequence.released_s)
                if reason:
                    self.releases_s[sequence.id] = [min(each, self.now_s) for each in self.releases_s[sequence.id]]
                    self.finished.append(self.live.pop(sequence.id))

    def abandon(self):
        plan = self.in_flight.pop()
        self._run(replace(plan, chunks=()))
        for block in (block for chunk in plan.chunks for _, state in chunk.saves for block in state):
            self._cache[block, 0] = "half written"
        self.now_s += self.seconds_for(plan) / 2
        self.scheduler.abandon()

    def seconds_for(self, plan):
        return sum(map(mul, work_of(plan), self.machine))

    def step(self):
        """Run a step, and return how many tokens each sequence had in it."""
        plan = self.plan()
        self.finish(plan)
        return {chunk.sequence_id: len(chunk.token_ids) for chunk in plan.chunks}

    def run_until(self, time_s):
        """Returns how many tokens each sequence had meanwhile."""
        tokens = Counter()
        while self.now_s < time_s and self.scheduler.has_work:
            tokens.update(self.step())
        self.now_s = max(self.now_s, time_s)
        return tokens

    def worst_gap_s(self, sequence):
        return max((later - earlier for earlier, later in itertools.pairwise(self.releases_s[sequence.id])), default=0)

    def met_targets(self, sequence):
        first_token_s = self.releases_s[sequence.id][0] - sequence.arrival_s
        return first_token_s <= sequence.targets.first_token_s and self.worst_gap_s(sequence) <= sequence.targets.gap_s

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
            tokens = [self._sampled[chunk.sequence_id][0] if each == PLACEHOLDER else each for each in chunk.token_ids]
            context = self._run_bounded(chunk, tokens, self._run_full(chunk, tokens))
            if self.checks_reads and (sequence := self.live.get(chunk.sequence_id)):
                assert context[: chunk.start] == sequence.token_ids[: chunk.start]
            if chunk.samples:
                ends = range(chunk.end - chunk.drafted, chunk.end + 1)
                sampled[chunk.sequence_id] = [next_token(context[:end]) for end in ends]
        self._sampled = sampled
        return sampled

    def _slot(self, table, position):
        return table[position // self.limits.block_size], position % self.limits.block_size

    def _run_full(self, chunk, tokens):
        """Returns the chunk's context. A slot of the table that keeps everything holds a token."""
        if not self.limits.cache.keeps_all:
            return [*(self._cache[self._slot(chunk.blocks, chunk.start - 1)] if chunk.start else ()), *tokens]
        slots = [(block, offset) for block in chunk.blocks for offset in range(self.limits.block_size)]
        self._cache.update(zip(slots[chunk.start : chunk.end], tokens, strict=True))
        return list(map(self._cache.get, slots[: chunk.end])) if chunk.samples or self.checks_reads else None

    def _run_bounded(self, chunk, tokens, context):
        """A window's slot holds the context up to there, and so does a state. All that is read has to agree."""
        costs = self.limits.cache
        for window, table in zip(costs.windows, chunk.tables[costs.keeps_all :], strict=True):
            self._cache |= {self._slot(table, at): context[: at + 1] for at in range(chunk.start, chunk.end)}
            seen = range(max(0, chunk.start + 1 - window), chunk.end)
            assert all(self._cache[self._slot(table, at)] == context[: at + 1] for at in seen)
        for position, state in chunk.saves:
            for part, block in enumerate(state):
                self._cache |= {(block, at): (part, context[:position]) for at in range(self.limits.block_size)}
        read = [self._cache[block, 0] for block in chunk.state]
        assert read == [(part, context[: chunk.start]) for part in range(costs.state_blocks if chunk.start else 0)]
        return context
