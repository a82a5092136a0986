"""A new family and a new weight format each need nothing but their own code."""

from pathlib import Path

import pytest
import torch
from checkpoints import assert_matches_transformers, load_in_float32, save_tiny_family
from traffic import record_calls

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.core import loading
from headway.engine.models import loader, registry
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.spec import Family
from headway.engine.weights.tensors import CheckpointTensors
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.quantized import Quantized

PROMPT = list(range(5, 40))
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=3, ignore_eos=True)


def mixtral(config, build):
    def block(layer):
        shape = config.num_local_experts, config.intermediate_size, ("w1", "w3", "w2")
        return DecoderBlock(
            layer.norm("input_layernorm"),
            layer.attention("self_attn"),
            layer.norm("post_attention_layernorm"),
            layer.experts("block_sparse_moe", *shape, top_k=config.num_experts_per_tok, normalise=True),
        )

    embeddings = build.embeddings("model.embed_tokens")
    return Decoder(embeddings, [block(layer) for layer in build.layers("model.layers")], build.norm("model.norm"))


def test_family_with_other_blocks_than_llamas_runs_layer_by_layer_and_matches_transformers(tmp_path, monkeypatch):
    for table in (loader.FAMILIES, loader.BUILDERS):
        monkeypatch.setitem(table, "mixtral", None)
    registry.register("mixtral", Family(windowed="every layer", has_experts=True))(mixtral)
    folder, fusions = save_tiny_family(tmp_path, "mixtral"), record_calls(monkeypatch, CpuBackend, "fuse")
    steps = record_calls(monkeypatch, DecoderBlock, "forward")
    (output,) = LLMEngine(EngineConfig(folder, num_threads=1)).generate([PROMPT], GREEDY)
    assert_matches_transformers(load_in_float32(folder), PROMPT, output, tolerance=0.01)
    assert steps
    assert not fusions


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_every_matrix_comes_through_the_weight_format(tiny_model, tmp_path, monkeypatch, family):
    class Zeros(CheckpointTensors):
        def read_quantized(self, name, shape):
            self.unread.remove(name)
            counts.append(shape[0] * shape[1])
            return Quantized(codes=torch.zeros(shape, dtype=torch.int8), bits=8)

    counts, folder = [], tiny_model if family == "llama" else save_tiny_family(tmp_path, family)
    monkeypatch.setattr(loading, "open_tensors", Zeros)
    (output,) = LLMEngine(EngineConfig(folder, num_threads=1)).generate([PROMPT], GREEDY)
    assert len({token.logprob for step in output.logprobs for token in step.top}) == 1
    assert sum(counts) == loader.read_spec(Path(folder, "config.json")).matrix_weights
