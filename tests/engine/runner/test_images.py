"""Images' features in a runner's steps, against transformers. The features are its own, so no tower runs here."""

import contextlib
import itertools
import os
import random
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from image_prompts import VisionCase, vision_case
from traffic import record_calls

from headway import EngineConfig
from headway.engine.models.image_tokens import attends_both_ways
from headway.engine.models.layers import decoder
from headway.engine.models.loader import load_model, read_spec
from headway.engine.runner import graphs
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.cpu import CpuRunner
from headway.engine.runner.gpu import GpuRunner
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.sampler import open_cpu_sampler, open_sampler
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.tensors import CheckpointTensors
from headway.scheduling.plan import Chunk, StepPlan
from headway_kernels.cpu import backend as cpu_backend
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import InterpretedGpu
from headway_kernels.metadata import AttentionMetadata
from headway_kernels.reference import ReferenceBackend

CONTEXT, BLOCKS_EACH = 320, 20
# Between them they do all that any family does with an image.
UNLIKE_FAMILIES = ["gemma3", "gemma4", "qwen3_5", "qwen3_vl"]
ON_A_GPU = os.environ["TRITON_INTERPRET"] == "0"


class Steps:
    """Runs two sequences through a runner, in steps that a test chooses, and keeps the logprobs after each token."""

    def __init__(self, case, backend, gpu=None, dtype=torch.float32):
        self.spec = spec = read_spec(Path(case.folder, "config.json"))
        weights = WeightLoader(CheckpointTensors(Path(case.folder)), dtype, backend)
        self._model = model = load_model(spec, weights, CONTEXT)
        layout = plan_layout(spec.caches, backend.kv_bytes_per_slot, 16, context=0)
        self._state_blocks = layout.costs.state_blocks
        self._cache = cache = KVCache(backend, layout, 2 * BLOCKS_EACH + 4 * self._state_blocks)
        if gpu:
            sampler = open_sampler(EngineConfig(), gpu, spec.vocab_size, 2)
            self.runner = GpuRunner(model, cache, gpu, sampler, slots=2, context=CONTEXT)
        else:
            self.runner = CpuRunner(model, cache, open_cpu_sampler(backend))
        self.runner.on_hidden = self._keep_logprobs

    def start(self, prompts, features):
        self._cache.memory[:, : self._cache.scratch_block] = 255
        self._prompts = prompts
        self.runner.image_features = {key: own.to(self._cache.memory.device) for key, own in features.items()}
        self._blocks = [list(range(each * BLOCKS_EACH, (each + 1) * BLOCKS_EACH)) for each in range(2)]
        self._turns, self.logprobs = [0, 0], [[] for _ in prompts]

    def run(self, ends, check=lambda: None):
        """Takes the sequences of these numbers up to these positions."""
        self.runner.submit(StepPlan(tuple(itertools.starmap(self._chunk, ends.items()))), {}, {}, check)
        self.runner.collect()

    def run_at_random(self, rng, longest_chunk, interrupt_rate=0):
        """Returns all logprobs."""
        while left := [each for each, own in enumerate(self.logprobs) if len(own) < len(self._prompts[each].token_ids)]:
            chosen = rng.sample(left, rng.randint(1, len(left)))
            ends = {each: self.end_after(each, rng.choice([1, rng.randint(1, longest_chunk)])) for each in chosen}
            checks = [None] * rng.randint(1, 60) + [InterruptedError] if rng.random() < interrupt_rate else None
            with contextlib.suppress(InterruptedError):
                self.run(ends, Mock(side_effect=checks))
        return torch.stack([row for own in self.logprobs for row in own])

    def run_whole(self):
        self.run({number: len(prompt.token_ids) for number, prompt in enumerate(self._prompts)})
        return torch.stack([row for own in self.logprobs for row in own])

    def end_after(self, number, tokens):
        prompt = self._prompts[number]
        end = min(len(self.logprobs[number]) + tokens, len(prompt.token_ids))
        whole_runs = [run for span in prompt.spans for run in span.runs if attends_both_ways(self.spec)]
        return next((stop for start, stop in whole_runs if start < end < stop), end)

    def _chunk(self, number, end):
        prompt, start = self._prompts[number], len(self.logprobs[number])
        firsts = (
            2 * BLOCKS_EACH + (2 * number + (self._turns[number] + each) % 2) * self._state_blocks for each in (0, 1)
        )
        read, written = (tuple(range(first, first + self._state_blocks)) for first in firsts)
        states = {"state": read * bool(start), "saves": ((end, written),)} if self._state_blocks else {}
        token_ids = tuple(prompt.token_ids[start:end])
        return Chunk(number, start, token_ids, self._blocks[number], samples=False, images=prompt.spans, **states)

    def _keep_logprobs(self, chunks, hidden):
        lengths = [len(chunk.token_ids) for chunk in chunks]
        logits = self._model.logits(hidden, torch.arange(len(hidden), device=hidden.device))[: sum(lengths)]
        for chunk, own in zip(chunks, logits.float().cpu().log_softmax(dim=1).split(lengths), strict=True):
            self.logprobs[chunk.sequence_id] += own
            self._turns[chunk.sequence_id] += 1


def expectations(case, names=("one", "several")):
    """The arguments of `Steps.start`, and transformers' logprobs."""
    prompts = [case.prompts[name] for name in names]
    logprobs, features = zip(*map(case.logprobs_and_features, prompts), strict=True)
    return (prompts, {key: own for each in features for key, own in each.items()}), torch.cat(logprobs)


def assert_close_to(actual, expected):
    """The worst of all tokens and the whole vocabulary, with a KV cache in 16 bits."""
    assert (actual - expected).abs().max() < 0.04


@pytest.fixture(scope="module")
def cpu():
    return CpuBackend("portable", threads=1)  # whose products round no activations


@pytest.mark.parametrize("family", [*UNLIKE_FAMILIES, "gemma4_unified", "mistral3"])
def test_logprobs_are_transformers_with_the_same_bits_in_any_chunks(cpu, family):
    (inputs, expected), steps = expectations(case := vision_case(family)), Steps(case, cpu)
    steps.start(*inputs)
    assert_close_to(whole := steps.run_whole(), expected)
    steps.start(*inputs)
    assert torch.equal(steps.run_at_random(random.Random(0), 40), whole)


@pytest.mark.parametrize("family", UNLIKE_FAMILIES)
def test_reference_back_end_agrees(family):
    (inputs, expected), steps = expectations(case := vision_case(family)), Steps(case, ReferenceBackend(1))
    steps.start(*inputs)
    assert_close_to(steps.run_at_random(random.Random(1), 60), expected)


def test_deepstack_is_added_once_in_the_loop_and_wherever_a_fused_step_gives_way(cpu, monkeypatch):
    (inputs, _), fused = expectations(case := vision_case("qwen3_vl")), Steps(case, cpu)
    with patch.object(decoder, "fuse_blocks", return_value=None):
        (loop := Steps(case, cpu)).start(*inputs)
    expected = loop.run_whole()
    monkeypatch.setattr(cpu_backend, "CHECK_EVERY_S", 0)
    picked = record_calls(monkeypatch, AttentionMetadata, "of_rows")
    for seed in range(3):
        fused.start(*inputs)
        assert torch.equal(fused.run_at_random(random.Random(seed), 40, interrupt_rate=0.8), expected)
    assert len(picked) > 5  # steps in which only some rows had a head start


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_chunk_may_begin_inside_a_run_that_attends_both_ways(cpu, family):
    ([prompt], features), _ = expectations(case := vision_case(family), ["one"])
    (steps := Steps(case, cpu)).start([prompt], features)
    whole = steps.run_whole()
    for start in prompt.spans[0].end - 1, prompt.spans[0].start + 3:  # as after a cached prefix
        del steps.logprobs[0][start:]
        assert torch.equal(steps.run_whole(), whole)


def test_placeholder_outside_an_image_is_plain_text(cpu):
    ([prompt], features), _ = expectations(case := vision_case("qwen3_vl"), ["one"])
    spelled = prompt._replace(images=())
    (steps := Steps(case, cpu)).start([prompt, spelled], features)
    with torch.no_grad():
        expected = case.oracle(torch.tensor([spelled.token_ids])).logits[0].log_softmax(dim=1)
    assert_close_to(steps.run_whole()[len(prompt.token_ids) :], expected)


def test_gemma4_without_the_setting_is_causal_within_an_image(cpu):
    inputs, expected = expectations(case := VisionCase("gemma4", use_bidirectional_attention=None), ["one"])
    (steps := Steps(case, cpu)).start(*inputs)
    assert not attends_both_ways(steps.spec)
    assert_close_to(steps.run_at_random(random.Random(0), 40), expected)


@pytest.mark.parametrize(("family", "in_pieces"), [("qwen3_5", False), ("qwen3_vl", True)])
def test_graphs_give_the_bits_of_the_plain_loop(cpu, monkeypatch, family, in_pieces):
    """On the CPU kernels, which are exact in any batch."""
    (inputs, _), plain = expectations(case := vision_case(family)), Steps(case, cpu)
    inputs[0][0] = inputs[0][0]._replace(images=())  # its steps must find no shifts left in the graphs' buffers
    plain.start(*inputs)
    graphed = Steps(case, cpu, InterpretedGpu())
    if in_pieces:
        graphed.runner.queue_in_pieces()
    graphed.runner.record_graphs(step_tokens=16)
    decodes, mixed = (record_calls(monkeypatch, each, "replay") for each in (graphs.DecodeGraphs, graphs.MixedGraphs))
    graphed.start(*inputs)
    assert torch.equal(graphed.run_at_random(random.Random(0), 4), plain.run_whole())
    for replays in (decodes, mixed) if in_pieces else (decodes,):
        assert {batch.rotary_shifts is None for _, batch, _ in replays} == {True, False}


@pytest.mark.skipif(not (ON_A_GPU or os.environ.get("ALL_FAMILIES") == "1"), reason="the interpreter takes minutes")
@pytest.mark.parametrize("family", UNLIKE_FAMILIES)
def test_cuda_path_agrees(gpu, family):
    from headway_kernels.cuda.backend import CudaBackend

    dtype = torch.bfloat16 if ON_A_GPU else torch.float32
    inputs, expected = expectations(case := vision_case(family), ["one"])
    steps = Steps(case, CudaBackend(gpu, dtype), gpu, dtype)
    steps.runner.record_graphs(step_tokens=16)
    steps.start(*inputs)
    tokens = len(expected)
    for end in steps.end_after(0, 7), steps.end_after(0, tokens - 3), tokens - 2, tokens - 1, tokens:
        steps.run({0: end})
    errors = (torch.stack(steps.logprobs[0]) - expected).abs()
    assert errors.median() < 0.1 if ON_A_GPU else errors.max() < 0.01
