"""A new family and a new weight format each need nothing but their own code."""

import textwrap
from pathlib import Path

import pytest
import torch
from checkpoints import assert_matches_transformers, load_in_float32, save_tiny_family, save_tiny_model
from traffic import record_calls

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.core.startup import loading
from headway.engine.models import loader, registry
from headway.engine.models.spec import Family
from headway.engine.weights.tensors import CheckpointTensors
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.quantized import Quantized

PROMPT = list(range(5, 40))
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=3, ignore_eos=True)


@pytest.fixture
def recipe(monkeypatch):
    """The file that CONTRIBUTING.md shows for a new family."""
    for table in (registry.FAMILIES, registry.BUILDERS):
        monkeypatch.setitem(table, "seed_oss", None)  # so that it is gone after the test
    section = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text().partition("## Add a model family")[2]
    return textwrap.dedent(section.partition("```python\n")[2].partition("```")[0])


def test_family_from_the_recipe_matches_transformers_and_gets_the_fast_path(recipe, tmp_path, monkeypatch):
    exec(recipe, {})
    folder = save_tiny_model(tmp_path, "seed_oss", attention_bias=True, attention_out_bias=False)
    fusions = record_calls(monkeypatch, CpuBackend, "fuse")
    (output,) = LLMEngine(EngineConfig(folder, num_threads=1, dtype="float32")).generate([PROMPT], GREEDY)
    assert_matches_transformers(load_in_float32(folder), PROMPT, output, tolerance=0.01)
    assert fusions


def test_family_that_transformers_lacks_asks_for_a_newer_one(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "llama9", Family())
    (tmp_path / "config.json").write_text('{"model_type": "llama9"}')
    with pytest.raises(StartupError, match="'llama9' need a newer transformers than 5"):
        loader.read_spec(tmp_path / "config.json")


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
