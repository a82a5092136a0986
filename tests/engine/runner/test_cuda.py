"""Tiny models through the whole CUDA path: under the interpreter, or with --gpu on a GPU."""

import random
from dataclasses import replace

import pytest
import torch
from checkpoints import VOCAB_SIZE, assert_matches_transformers, load_in_float32, save_tiny_family, save_tiny_model
from traffic import record_calls, watch_draft_model, watch_shortcuts

from headway import EngineConfig, LLMEngine, RequestOutput, SamplingParams, StartupError
from headway.engine.core.startup import runner_builder
from headway.engine.core.startup.profiler import Profiler
from headway.engine.runner.kv_cache import KVCache
from headway.engine.weights.loader import name_of
from headway.scheduling.cost import StepCost

TOLERANCE = {"float16": 0.03, "bfloat16": 0.25}
TOKEN_BYTES = 2 * 2 * 2 * 24 * 2
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter takes its time over each head
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=3, ignore_eos=True)
pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def no_interpreted_trials(monkeypatch, gpu):
    """The interpreter takes longer over them than over a test's own steps. test_serve.py has a start with them."""
    if gpu.device.type != "cuda":
        monkeypatch.setattr(Profiler, "warm_up", lambda *_: None)
        monkeypatch.setattr(Profiler, "measure_step_cost", lambda *_: StepCost([1e-3, 1e-5, 1e-5, 1e-9, 1e-9]))


def start(folder, **settings):
    defaults = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 12, "swap_space": 0}
    return LLMEngine(EngineConfig(folder, **defaults | settings))


def random_prompts(*lengths):
    return [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in lengths]


@pytest.mark.parametrize(
    "variant",
    [{}, {"model_type": "qwen3", "attention_bias": True, "use_sliding_window": True, "sliding_window": 9}],
    ids=["llama", "qwen3"],
)
def test_tiny_model_matches_transformers(tmp_path, gpu_dtype, variant):
    folder = save_tiny_model(tmp_path, shard_size="50KB", max_window_layers=1, **variant)
    oracle, prompts = load_in_float32(folder), random_prompts(1, 5, 30)
    for prompt, output in zip(prompts, start(folder, dtype=gpu_dtype).generate(prompts, GREEDY), strict=True):
        assert_matches_transformers(oracle, prompt, output, TOLERANCE[gpu_dtype])


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3_text", "phi3", "mixtral"])
def test_transformers_code_on_our_kernels_matches_transformers(tmp_path, gpu, family):
    folder, prompts = save_tiny_family(tmp_path, family, **NARROW), random_prompts(2, 13)
    # Gemma is refused in float16 on a real GPU, and bfloat16 is coarse enough to change which experts are chosen.
    dtype = name_of(gpu.dtypes[0]) if family.startswith("gemma") else "float16"
    outputs = start(folder, dtype=dtype, max_num_seqs=2).generate(prompts, replace(GREEDY, max_tokens=3))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches_transformers(load_in_float32(folder), prompt, output, TOLERANCE[dtype])


def test_graphs_match_eager_steps(tiny_model):
    # Three requests in a bucket of four. One crosses into a new block, so the graph's tables must be refreshed.
    prompts = random_prompts(1, 2, 13)
    graphs, eager = (
        start(tiny_model, dtype="float16", enforce_eager=flag).generate(prompts, GREEDY) for flag in (False, True)
    )
    for ours, expected in zip(graphs, eager, strict=True):
        assert ours.token_ids == expected.token_ids
        logprobs = [[token.logprob for token in output.logprobs] for output in (ours, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=0.01)


def test_drafts_as_rows_of_a_graph_match_transformers(tiny_model, monkeypatch):
    counts, prompt = watch_shortcuts(monkeypatch), [1, 2, 3, 4] + [7] * 8
    engine = start(tiny_model, dtype="float16", speculative_ngram=3)
    (output,) = engine.generate([prompt], SamplingParams(temperature=0, max_tokens=5, logprobs=0, logit_bias={7: 100}))
    assert (output.token_ids, counts["accepted"] >= 2) == ((7,) * 5, True)
    expected = load_in_float32(tiny_model)(torch.tensor([prompt + [7] * 4])).logits[0, -5:].log_softmax(-1)[:, 7]
    assert [token.logprob for token in output.logprobs] == pytest.approx(expected.tolist(), abs=TOLERANCE["float16"])


def test_draft_model_s_guesses_are_right_and_its_answer_matches_transformers(tmp_path, monkeypatch):
    counts, folder, (prompt,) = watch_draft_model(monkeypatch), save_tiny_model(tmp_path, **NARROW), random_prompts(5)
    speculation = {"model": folder, "num_speculative_tokens": 2}
    engine = start(folder, dtype="float16", kv_cache_memory_bytes=2**16, speculative_config=speculation)
    (output,) = engine.generate([prompt], GREEDY)
    assert counts["accepted"] == counts["drafted"] >= 2
    assert_matches_transformers(load_in_float32(folder), prompt, output, TOLERANCE["float16"])


def test_victim_comes_back_from_swap(tiny_model, monkeypatch):
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    engine = start(tiny_model, dtype="float16", kv_cache_memory_bytes=32 * TOKEN_BYTES, swap_space=0.001)
    transfers = record_calls(monkeypatch, KVCache, "transfer")
    bulk_prompt, urgent_prompt = random_prompts(18, 17)
    bulk = engine.add_request(bulk_prompt, GREEDY, priority=1)
    outputs = [output for _ in range(4) for output in engine.step()]
    engine.add_request(urgent_prompt, SamplingParams(max_tokens=1))
    while engine.has_unfinished_requests():
        outputs += engine.step()
    victim = RequestOutput.join([output for output in outputs if output.request_id == bulk])
    assert victim.preemptions == 1
    assert [each.to_host for (plan,) in transfers for each in plan.transfers] == [True, True, False, False]
    assert_matches_transformers(load_in_float32(tiny_model), bulk_prompt, victim, TOLERANCE["float16"])


def test_heads_that_are_too_large_are_refused_before_the_weights_load(tmp_path, monkeypatch):
    loads = record_calls(monkeypatch, runner_builder, "load_model")
    with pytest.raises(StartupError, match="heads of up to 512 dimensions, not 544"):
        start(save_tiny_model(tmp_path, head_dim=544))
    assert not loads
