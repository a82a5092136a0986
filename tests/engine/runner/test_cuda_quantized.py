"""Quantised weights through the whole CUDA path: under the interpreter, or with --gpu on a GPU."""

from dataclasses import replace

import pytest
import torch
from checkpoints import assert_matches_transformers, load_in_float32, save_tiny_model
from quantized_cases import random_quantized

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.core.startup import devices, loading
from headway.engine.core.startup.profiler import Profiler
from headway.engine.weights.rounding import quantize_fp8
from headway.engine.weights.tensors import CheckpointTensors, QuantizedFormat

TOLERANCE = {"float16": 0.03, "bfloat16": 0.25}
FP8_TOLERANCE = 0.5  # transformers doesn't round its activations
PROMPT = [5, 17, 3, 42, 8]
# A type for each matrix, as in a GGUF. The others stay plain.
KINDS = {
    "embed_tokens": "Q6_K",
    "q_proj": "Q4_K",
    "k_proj": "Q4_K",
    "v_proj": "Q6_K",
    "gate_proj": "W4 in activation order",
    "down_proj": "MXFP4",
    "lm_head": "Q8_0",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return save_tiny_model(tmp_path_factory.mktemp("plain"), tie_word_embeddings=False, **narrow)


@pytest.fixture
def generate(gpu, gpu_dtype, folder, monkeypatch):
    monkeypatch.setattr(devices, "find_gpu", lambda *_: gpu)
    monkeypatch.setattr(Profiler, "warm_up", lambda *_: None)
    monkeypatch.setattr(Profiler, "_seconds_for", lambda *_: 0.001)

    def run(**settings):
        config = EngineConfig(folder, device="cuda", dtype=gpu_dtype, max_num_seqs=1, swap_space=0, **settings)
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=3, ignore_eos=True)
        return LLMEngine(config).generate([PROMPT], params)[0]

    return run


@pytest.mark.parametrize("in_fp8", [False, True], ids=["weight-only", "FP8 products"])
def test_checkpoint_rounded_to_fp8_matches_transformers_with_those_weights(
    gpu, gpu_dtype, folder, generate, monkeypatch, in_fp8
):
    if not in_fp8:
        monkeypatch.setattr(gpu, "capability", 80)
    oracle = load_in_float32(folder)
    for name, weight in oracle.named_parameters():
        if name.endswith("proj.weight"):
            weight.data = quantize_fp8(weight.data).dequantize()
    tolerance = FP8_TOLERANCE if in_fp8 else TOLERANCE[gpu_dtype]
    assert_matches_transformers(oracle, PROMPT, generate(quantization="fp8"), tolerance)


def test_quantized_checkpoint_of_mixed_types_matches_transformers(gpu_dtype, folder, generate, monkeypatch):
    torch.manual_seed(0)
    oracle, stored = load_in_float32(folder), {}
    for name, weight in oracle.named_parameters():
        if kind := KINDS.get(name.split(".")[-2]):
            codes = random_quantized(kind, *weight.shape)
            stored[name] = replace(codes, output_scales=weight.data.std() / codes.dequantize().norm(dim=1) * 8)
            weight.data = stored[name].dequantize()

    class Source(CheckpointTensors):
        format = QuantizedFormat("mixed types", frozenset(), bits=6)

        def read_quantized(self, name, shape):
            if name in stored:
                self.unread.remove(name)
            return stored.pop(name, None)

    monkeypatch.setattr(loading, "open_tensors", lambda folder, **_: Source(folder))
    assert_matches_transformers(oracle, PROMPT, generate(), TOLERANCE[gpu_dtype])
    assert not stored
