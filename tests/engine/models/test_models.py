import random
import statistics
from dataclasses import replace

import pytest
import torch
from checkpoints import (
    FAMILIES,
    REAL_MODEL,
    VOCAB_SIZE,
    assert_matches_transformers,
    load_in_float32,
    save_tiny_model,
)
from single_steps import least_cache_bytes
from transformers import AutoTokenizer

from headway import EngineConfig, LLMEngine, RequestOutput, SamplingParams
from headway_kernels.cpu.builds import BUILDS, usable_builds

REAL_GPT2 = "distilbert/distilgpt2"
GREEDY = SamplingParams(temperature=0, max_tokens=32, logprobs=5, ignore_eos=True)
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True},
    "float16 in shards": {"dtype": torch.float16, "shard_size": "50KB"},
    "float32": {"dtype": torch.float32, "num_key_value_heads": 6},
    "llama3": {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "yarn": {"rope_parameters": SCALED | {"rope_type": "yarn"}},
    "mistral": {"model_type": "mistral", "sliding_window": 20},
    "ministral": {
        "model_type": "mistral",
        "sliding_window": 20,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3"},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
} | {family: {"model_type": family} | settings for family, settings in FAMILIES.items()}
# With a window of 9, two experts nearly tie for one of the tokens below, and the KV cache's 16 bits decide.
VARIANTS["gpt_oss"]["sliding_window"] = 10


def run_each_more_urgent(engine, prompts):
    """Each prompt arrives once the one before it has begun its answer."""
    outputs = {}
    for number, prompt in enumerate(prompts):
        outputs[latest := engine.add_request(prompt, replace(GREEDY, max_tokens=12), priority=-number)] = []
        while engine.has_unfinished_requests() and (prompt is prompts[-1] or not outputs[latest]):
            for output in engine.step():
                outputs[output.request_id].append(output)
    return [RequestOutput.join(parts) for parts in outputs.values()]


@torch.no_grad()
def median_error(oracle, prompt, output):
    logits = oracle(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
    pairs = zip(logits.log_softmax(1), output.logprobs, strict=True)
    return statistics.median(abs(row[token.token_id] - token.logprob) for row, step in pairs for token in step.top)


@pytest.mark.parametrize("variant", VARIANTS)
def test_family_matches_transformers_on_every_back_end_when_chunked_and_preempted(tmp_path, variant):
    folder = save_tiny_model(tmp_path, **VARIANTS[variant])
    oracle = load_in_float32(folder)
    has_experts = any(".experts." in name for name in oracle.state_dict())
    prompts = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (90, 1, 80)]
    for kernels in [*usable_builds(), "reference"]:
        is_coarse = kernels in BUILDS and BUILDS[kernels].bfloat16_dots
        config = EngineConfig(folder, kernels=kernels, num_threads=1, max_num_batched_tokens=23)
        tight = replace(config, kv_cache_memory_bytes=least_cache_bytes(config, 128))
        outputs = run_each_more_urgent(LLMEngine(tight), prompts)
        assert outputs[0].preemptions > 0
        for prompt, output in zip(prompts, outputs, strict=True):
            if is_coarse and has_experts:  # bfloat16 decides some near ties between experts the other way
                assert median_error(oracle, prompt, output) < 0.05
            else:
                assert_matches_transformers(oracle, prompt, output, tolerance=0.1 if is_coarse else 0.01)


def test_ids_beyond_the_tokenizer_have_the_models_logprobs_and_no_text(tiny_model):
    padding = VOCAB_SIZE - 1
    forced = SamplingParams(max_tokens=1, logprobs=0, logit_bias={padding: 100})
    (output,) = LLMEngine(EngineConfig(tiny_model)).generate([[5, 6]], forced)
    expected = load_in_float32(tiny_model)(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(0)[padding].item()
    assert (output.token_ids, output.text) == ((padding,), "")
    assert output.logprobs[0].logprob == pytest.approx(expected, abs=0.01)


def test_yarn_stretches_the_context(tmp_path):
    folder = save_tiny_model(tmp_path, max_position_embeddings=128, **VARIANTS["yarn"])
    assert LLMEngine(EngineConfig(folder)).max_model_len == 512


def test_dtype_rounds_the_weights(tmp_path):
    folder = save_tiny_model(tmp_path, dtype=torch.float32)
    (exact,), (rounded,) = (
        LLMEngine(EngineConfig(folder, dtype=dtype)).generate([[5, 6, 7]], GREEDY) for dtype in ("auto", "bfloat16")
    )
    assert 0 < abs(exact.logprobs[0].logprob - rounded.logprobs[0].logprob) < 0.1


@pytest.mark.parametrize(("quantization", "loss"), [("int8", 0.3), ("int4", 2)])
def test_quantised_model_is_near_16_bits_and_the_same_on_every_back_end(tiny_model, quantization, loss):
    prompt, forced = list(range(5, 60)), SamplingParams(max_tokens=20, logprobs=0, logit_bias={7: 100})

    def logprobs(**settings):
        (output,) = LLMEngine(EngineConfig(tiny_model, **settings)).generate([prompt], forced)
        return [token.logprob for token in output.logprobs]

    exact, expected = logprobs(), logprobs(quantization=quantization, kernels="reference")
    assert expected == pytest.approx(exact, abs=loss)
    assert expected != pytest.approx(exact, abs=0.02)
    for kernels in usable_builds():
        tolerance = 0.15 if quantization == "int4" or BUILDS[kernels].byte_dots else 0.01  # by its activations' bits
        assert logprobs(quantization=quantization, kernels=kernels) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("model", [REAL_MODEL, REAL_GPT2])
def test_real_model_matches_transformers_in_float32(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = ["The three primary colours are", "def fibonacci(n):", "It was a dark and stormy night. " * 40]
    prompts = [tokenizer.encode(text) for text in texts]
    outputs = LLMEngine(EngineConfig(model, max_model_len=1024)).generate(texts, GREEDY)
    oracle = load_in_float32(model)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches_transformers(oracle, prompt, output, tolerance=0.03)
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)


def test_int8_tells_tokens_apart_though_gpt2s_logits_share_a_large_offset():
    prompt = AutoTokenizer.from_pretrained(REAL_GPT2).encode("It was a dark and stormy night, and the")
    (output,) = LLMEngine(EngineConfig(REAL_GPT2, quantization="int8", num_threads=1)).generate([prompt], GREEDY)
    assert_matches_transformers(load_in_float32(REAL_GPT2), prompt, output, tolerance=0.3)
