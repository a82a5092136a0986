from unittest.mock import Mock

import pytest
import torch
from checkpoints import FAMILIES, save_tiny_model, tiny_config
from traffic import record_calls

from headway import EngineConfig, LLMEngine, StartupError
from headway.cli.preflight import check_settings
from headway.engine.core.startup import devices
from headway.engine.models.layers.parallel import Partition
from headway.engine.models.loader import load_model, read_spec
from headway.engine.weights import checkpoint
from headway.engine.weights.loader import MatrixRef, WeightLoader
from headway.engine.weights.tensors import CheckpointTensors, RandomTensors
from headway_kernels.gpu import CudaGpu
from headway_kernels.reference import ReferenceBackend


@pytest.mark.parametrize(("kv_heads", "most"), [(2, 0.5), (1, 0.54)])
def test_each_of_two_ranks_takes_in_half_the_weights(tmp_path, monkeypatch, kv_heads, most):
    save_tiny_model(tmp_path, num_key_value_heads=kv_heads)
    spec, backend = read_spec(tmp_path / "config.json"), ReferenceBackend(threads=1)
    calls = record_calls(monkeypatch, ReferenceBackend, "pack")
    for rank in range(2):
        weights = WeightLoader(CheckpointTensors(tmp_path), torch.float32, backend)
        load_model(spec, weights, 16, Mock(partition=Partition(rank, 2)))
        held = sum(tensor.numel() for call in calls for tensor in call)
        assert held == Partition(rank, 2).weight_count(spec, spec.matrix_weights) <= most * spec.matrix_weights
        calls.clear()


def test_parts_of_random_weights_are_those_of_the_whole_and_hold_no_more():
    weights = WeightLoader(RandomTensors(torch.float32, count=28), torch.float32, ReferenceBackend(threads=1))
    parts = [weights.read(MatrixRef("name", (7, 4), (Partition(rank, 2).of(7),))) for rank in range(2)]
    assert torch.equal(torch.cat(parts), weights.read(MatrixRef("name", (7, 4))))
    assert [part.untyped_storage().nbytes() for part in parts] == [3 * 16, 4 * 16]


@pytest.mark.parametrize(
    ("family", "ranks", "reason"),
    [
        ("llama", 4, "4 doesn't divide the model's 6 query heads and 2 KV heads. These sizes do: 1, 2, 6."),
        ("llama", 3, "3 doesn't divide"),
        ("llama", 12, "12 doesn't divide"),
        ("gemma2", 2, "must be 1 for models of type 'gemma2', which run as transformers' code"),
        (
            "qwen3_next",
            6,
            "2 key heads of gated delta layers, and 6 query heads and 2 KV heads. These sizes do: 1, 2.$",
        ),
        ("deepseek_v3", 4, "the model's 6 query heads. These sizes do: 1, 2, 3, 6.$"),
        ("gemma4_unified_text", 3, "and 2 KV heads, and 6 query heads and 1 KV heads. These sizes do: 1, 2, 6.$"),
    ],
)
def test_size_that_does_not_fit_is_refused_before_weights_are_fetched(tmp_path, monkeypatch, family, ranks, reason):
    tiny_config(family, **FAMILIES.get(family, {})).save_pretrained(tmp_path)
    monkeypatch.delattr(checkpoint, "fetch_files")
    for start in (LLMEngine, check_settings):
        with pytest.raises(StartupError, match=reason):
            start(EngineConfig(tmp_path, tensor_parallel_size=ranks))


def test_each_rank_needs_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(CudaGpu, "__init__", lambda self: setattr(self, "device", torch.device("cuda", 1)))
    monkeypatch.setattr(devices, "find_gpu", lambda *_: CudaGpu())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert devices.find_other_gpus(EngineConfig(tensor_parallel_size=3), CudaGpu()) == [2, 0]
    with pytest.raises(StartupError, match="4 needs as many GPUs, but torch finds 3"):
        LLMEngine(EngineConfig("/never/looked/for", tensor_parallel_size=4))


@pytest.mark.parametrize(("total", "each"), [(1, "1 thread"), (5, "2 threads")])
def test_ranks_share_the_threads(total, each):
    config = EngineConfig(num_threads=total, tensor_parallel_size=2)
    assert devices.open_backend(config, None, torch.float32, []).description.endswith(each)
