"""Ranks on real gloo, but with threads for the followers, which start at no cost. test_processes.py has processes."""

import contextlib
import os
import random
import signal
import socket
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from checkpoints import (
    NATIVE_FAMILIES,
    VOCAB_SIZE,
    assert_matches_transformers,
    load_in_float32,
    save_tiny_family,
    save_tiny_model,
)
from random_adapters import adapt
from safetensors.torch import load_file
from tiny_quantized import PROMPT, copy_checkpoint, read_oracle
from traffic import random_requests, record_calls, related_requests, run_alone, run_crowded, watch_shortcuts

from headway import (
    EngineConfig,
    EngineUnavailableError,
    LLMEngine,
    RequestOutput,
    SamplingParams,
    StructuredOutputs,
    host,
)
from headway.engine.core import rank_main as follower
from headway.engine.core.startup import devices, profiler
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.core.startup.runner_builder import CPU_WORKING_BYTES
from headway.engine.distributed import ranks as ranks_module
from headway.engine.distributed.channel import Channel
from headway.engine.distributed.collectives import Gloo
from headway.engine.distributed.ranks import follow
from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.runner.cpu import CpuRunner
from headway.engine.runner.kv_cache import KVCache
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import InterpretedGpu

GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=5, ignore_eos=True)
PROMPTS = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (1, 40)]
HEAD_TOKEN_BYTES = 2 * 2 * 32 * 2  # what a token costs a rank that has one KV head
MIB = 2**20


class FollowerThread(threading.Thread):
    """In `subprocess.Popen`'s place."""

    def __init__(self, command, *, pass_fds, **_):
        super().__init__(daemon=True)
        self._socket = socket.socket(fileno=os.dup(pass_fds[0]))
        self.start()

    def run(self):
        with self._socket, contextlib.suppress(ConnectionError):
            channel = Channel(os.dup(self._socket.fileno()))
            follow(channel, follower.load(channel))

    def kill(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self):
        return -signal.SIGKILL


@pytest.fixture(autouse=True)
def threads_for_followers(monkeypatch):
    monkeypatch.setattr(ranks_module, "subprocess", Mock(Popen=FollowerThread))
    monkeypatch.setattr(profiler, "TIMED_CONTEXT", 1)
    yield
    for thread in threading.enumerate():
        if isinstance(thread, FollowerThread):  # one that left gloo only while Python exits would abort it
            thread.kill()
            thread.join(timeout=10)


def is_follower():
    return isinstance(threading.current_thread(), FollowerThread)


@pytest.mark.parametrize(
    ("ranks", "variant"),
    [
        (2, {"attention_bias": True, "shard_size": "50KB"}),
        (2, {"model_type": "qwen3", "tie_word_embeddings": True, "num_key_value_heads": 1}),
        (3, {"model_type": "mistral", "sliding_window": 20, "num_key_value_heads": 6, "vocab_size": VOCAB_SIZE + 1}),
        (4, {"model_type": "qwen2", "num_attention_heads": 8}),
    ],
    ids=["biases", "norms, tied, one KV head", "uneven MLP and vocabulary", "KV heads in pairs"],
)
def test_ranks_give_one_ranks_greedy_tokens_and_transformers_logprobs(tmp_path, ranks, variant):
    config = EngineConfig(save_tiny_model(tmp_path, **variant), num_threads=1, max_num_batched_tokens=23)
    alone = LLMEngine(config).generate(PROMPTS, GREEDY)
    split = LLMEngine(replace(config, tensor_parallel_size=ranks)).generate(PROMPTS, GREEDY)
    assert [output.token_ids for output in split] == [output.token_ids for output in alone]
    oracle = load_in_float32(config.model)
    for prompt, output in zip(PROMPTS, split, strict=True):
        assert_matches_transformers(oracle, prompt, output, tolerance=0.01)


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_every_kind_of_layer_splits_along_with_its_adapter(tmp_path, family):
    oracle = load_in_float32(save_tiny_family(tmp_path, family))
    config = EngineConfig(tmp_path, tensor_parallel_size=2, dtype="float32", **adapt(oracle, tmp_path / "adapter"))
    (output,) = LLMEngine(config).generate(PROMPTS[1:], GREEDY, lora="own")
    assert_matches_transformers(oracle, PROMPTS[1], output, tolerance=0.01)


def test_a_mixture_and_its_shared_expert_take_one_all_reduce(tmp_path, monkeypatch):
    engine = LLMEngine(EngineConfig(save_tiny_family(tmp_path, "glm4_moe"), tensor_parallel_size=2))
    callers, all_reduce = [], Gloo.all_reduce
    monkeypatch.setattr(Gloo, "all_reduce", lambda *arguments: callers.append(is_follower()) or all_reduce(*arguments))
    engine.generate([[5]], SamplingParams(max_tokens=1))
    assert callers.count(False) == 1 + 2 * 2  # the embeddings, and each layer's attention and MLP or mixture


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"load_format": "pt"}, 0.01), ({"kernels": "reference"}, 0.01), ({"quantization": "int8"}, 0.3)],
    ids=["pt", "reference", "int8"],
)
def test_other_formats_and_back_ends_split_too(tmp_path, settings, tolerance):
    folder = save_tiny_model(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (output,) = LLMEngine(EngineConfig(folder, tensor_parallel_size=2, **settings)).generate(PROMPTS[1:], GREEDY)
    assert_matches_transformers(load_in_float32(folder), PROMPTS[1], output, tolerance)


@pytest.mark.parametrize("name", ["gptq-actorder", "ct-mixed-ints", "ct-mixed-floats", "modelopt-nvfp4"])
def test_quantised_checkpoints_split_too_even_within_a_group(tmp_path, name):
    engine = LLMEngine(EngineConfig(copy_checkpoint(name, tmp_path), tensor_parallel_size=2))
    (output,) = engine.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    expected, _ = read_oracle(name)
    assert (torch.tensor([token.logprob for token in output.prompt_logprobs]) - expected).abs().mean() < 0.04


@pytest.mark.parametrize(
    ("ranks", "device", "overlap"),
    [(2, "cpu", False), (3, "cpu", True), (2, "cuda", True)],
    ids=["2", "3", "GPU runner"],
)
def test_any_schedule_gives_the_bits_of_a_lone_run(tmp_path, monkeypatch, ranks, device, overlap):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    monkeypatch.setattr(devices, "find_gpu", lambda *_: InterpretedGpu() if device == "cuda" else None)
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    counts, transfers = watch_shortcuts(monkeypatch), record_calls(monkeypatch, KVCache, "transfer")
    config = EngineConfig(
        save_tiny_model(tmp_path, num_key_value_heads=ranks),
        tensor_parallel_size=ranks,
        max_num_batched_tokens=20,
        kv_cache_memory_bytes=128 * HEAD_TOKEN_BYTES,
        swap_space=64 * HEAD_TOKEN_BYTES / 2**30,
        speculative_ngram=4,
    )
    (core, _), rng = load_core(config, overlap=overlap), random.Random(0)
    requests = related_requests(rng, 6)
    samples, _, load = run_crowded(core, requests, rng, abort_rate=0, arrival_rate=0.5)
    assert load.preemptions >= 2
    assert any(plan.transfers for (plan,) in transfers)
    assert counts["cached"] > 0
    assert counts["drafted"] > counts["accepted"] > 0
    assert samples == {request.request_id: run_alone(core, request) for request in requests}


def test_prompt_scores_and_grammars_are_those_of_one_rank(tiny_model):
    params = replace(GREEDY, prompt_logprobs=1, structured_outputs=StructuredOutputs(regex="[0-9]{20}"))
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=150)  # its logits take more than one gathering a step
    configs = (EngineConfig(tiny_model, tensor_parallel_size=ranks, max_num_batched_tokens=100) for ranks in (1, 2))
    (alone,), (split,) = (LLMEngine(config).generate([prompt], params) for config in configs)
    assert split.text == alone.text
    assert split.text.isdigit()
    expected = [token.logprob for token in alone.prompt_logprobs[1:]]
    assert [token.logprob for token in split.prompt_logprobs[1:]] == pytest.approx(expected, abs=0.01)


def test_step_gives_a_pulse_between_layers_and_is_never_abandoned(tiny_model, monkeypatch):
    heartbeat, pulses, all_reduce = SharedHeartbeat(), set(), Gloo.all_reduce
    monkeypatch.setattr(Gloo, "all_reduce", lambda *arguments: pulses.add(heartbeat.pulse) or all_reduce(*arguments))
    core, _ = load_core(EngineConfig(tiny_model, tensor_parallel_size=2))
    core.record_in(heartbeat)
    core.add(*random_requests(random.Random(0), 1))
    assert len(core.step(Mock(has_arrival_better_than=lambda *_: True)).tokens) == 1
    assert len(pulses) == 4  # in the trials, at the embeddings, and in each layer


def test_ranks_share_the_least_memory_that_any_of_them_sees(tiny_model, monkeypatch):
    for_each = CPU_WORKING_BYTES + 4 * MIB
    monkeypatch.setattr(host, "available_bytes", lambda: 2 * for_each if is_follower() else 2**40)
    caches = record_calls(monkeypatch, KVCache, "__init__")
    _, ready = load_core(EngineConfig(tiny_model, tensor_parallel_size=2))
    assert [blocks for _, _, blocks in caches] == [ready.blocks] * 2
    assert 1.8 * MIB < ready.blocks * 16 * HEAD_TOKEN_BYTES < 2 * MIB  # half of what the weights leave


def test_progress_bar_stays_out_of_a_log(tiny_model, capfd):
    for ranks in (1, 2):
        load_core(EngineConfig(tiny_model, tensor_parallel_size=ranks))
    assert capfd.readouterr().err == ""


def test_fullest_gpu_sizes_every_cache(tiny_model, monkeypatch):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    monkeypatch.setattr(devices, "find_gpu", lambda *_: InterpretedGpu())
    monkeypatch.setattr(InterpretedGpu, "memory", lambda _: ((513 if is_follower() else 1000) * MIB, 1000 * MIB))
    _, ready = load_core(EngineConfig(tiny_model, tensor_parallel_size=2, swap_space=0))
    assert ready.blocks * 16 * HEAD_TOKEN_BYTES == MIB
    assert any("CUDA graphs are off" in line for _, line in ready.log)


def test_ctrl_c_within_a_step_changes_no_answer(tiny_model, monkeypatch):
    engine = LLMEngine(EngineConfig(tiny_model, tensor_parallel_size=2))
    (expected,) = engine.generate(["hello"], GREEDY)
    engine.add_request("hello", GREEDY)
    outputs, all_reduce = engine.step(), Gloo.all_reduce

    def interrupted(*arguments):
        if not is_follower():
            signal.raise_signal(signal.SIGINT)
        all_reduce(*arguments)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
    with monkeypatch.context() as patch:
        patch.setattr(Gloo, "all_reduce", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert RequestOutput.join(outputs).logprobs == expected.logprobs


def test_engine_refuses_to_go_on_after_an_error_within_a_step(tiny_model, monkeypatch):
    engine = LLMEngine(EngineConfig(tiny_model, tensor_parallel_size=2))
    with monkeypatch.context() as patch:
        patch.setattr(CpuRunner, "_token_ids", Mock(side_effect=MemoryError))  # only rank 0 has this runner
        with pytest.raises(MemoryError):
            engine.generate(["hello"])
    with pytest.raises(EngineUnavailableError, match="fell out of step after MemoryError"):
        engine.generate(["hello"])
