"""What the tests of all families share: the size of a tight cache, and one step of a model without an engine."""

from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headway.engine.core.startup.devices import open_backend
from headway.engine.models.layers import decoder
from headway.engine.models.loader import load_model, read_spec
from headway.engine.runner.batches import integers, make_batch
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.kv_cache import KVCache
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.tensors import CheckpointTensors
from headway_kernels.cpu.backend import CpuBackend

# They read a tensor's contents on the host, or make a tensor there. A CUDA graph can record neither.
HOST_BOUND = {"_local_scalar_dense", "is_nonzero", "item", "equal", "nonzero", "bincount", "lift_fresh"}


def least_cache_bytes(config, tokens):
    """The smallest KV cache for a request of so many tokens."""
    spec = read_spec(Path(config.model, "config.json"))
    slot_bytes = open_backend(config, None, spec.dtype, []).kv_bytes_per_slot
    layout = plan_layout(spec.caches, slot_bytes, config.block_size, spec.max_positions)
    return layout.costs.least_blocks(tokens, config.block_size) * layout.block_bytes


def one_step(folder):
    """A model that runs layer by layer, and the arguments of its `forward`."""
    spec, backend = read_spec(folder / "config.json"), CpuBackend("portable", threads=1)
    with patch.object(decoder, "fuse_blocks", return_value=None):
        model = load_model(spec, WeightLoader(CheckpointTensors(folder), torch.float32, backend), max_length=16)
    cache = KVCache(backend, plan_layout(spec.caches, backend.kv_bytes_per_slot, 16, 16), blocks=0)
    batch = make_batch([cache.scratch_chunk(2)], cache.block_size, cache.costs.state_blocks)
    return model, (integers([5, 6]), batch, cache.layers)


def host_bound_operations(folder):
    """Those of the layers' Python code, which a GPU runs too."""

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    operators, (model, step), rows = set(), one_step(folder), integers([1])
    with Watcher():
        model.logits(model.forward(*step), rows)
    return operators & HOST_BOUND


def assert_step_can_be_abandoned(folder):
    model, step = one_step(folder)
    expected = model.forward(*step)
    with pytest.raises(InterruptedError):
        model.forward(*step, Mock(side_effect=[None, InterruptedError]))
    assert torch.equal(model.forward(*step), expected)
