"""The part that times our attention kernels beside torch's flash and cuDNN attention, and FlashInfer if it is there."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from gpu.scale import MAX_POSITIONS, AttentionCase, Scale
from gpu.stage import Figures, median_seconds, run_stage
from headway import EngineConfig
from headway.engine.core.startup.devices import find_gpu, open_backend
from headway_kernels.backend import Backend
from headway_kernels.gpu import Gpu
from headway_kernels.layers import Attention, Heads
from headway_kernels.metadata import AttentionMetadata

BLOCK_SIZE = 16
COLD_BYTES = 256 << 20  # several times a GPU's L2 cache
MAX_COPIES = 64
REPLAYS = 10
TOLERANCE = 0.03  # of a row's norm
FLASHINFER_WORKSPACE_BYTES = 256 << 20


@dataclass(frozen=True)
class Inputs:
    """One layer's queries, and its KV in shuffled blocks."""

    case: AttentionCase
    heads: Heads
    qkv: Tensor  # [rows, query, key and value heads * head size]
    caches: list[Tensor]  # alike, each [slots, 2, KV heads, head size]. Used in turn, as layers are, none stays in L2
    tables: Tensor  # [sequences, blocks]

    @property
    def queries(self) -> Tensor:
        """[rows, heads, head size]"""
        return self.qkv.unflatten(1, (-1, self.heads.size))[:, : self.heads.queries].contiguous()


Call = Callable[[], Tensor]
Kernel = Callable[[Inputs], list[Call]]  # gives a call for each cache. Whatever it does itself isn't timed


def attention(scale: Scale, previews: str) -> Figures:
    gpu, dtype = find_gpu(EngineConfig(device="cuda"), []), getattr(torch, scale.dtype)

    def ours(names: str) -> Kernel:
        return partial(_headway, open_backend(EngineConfig(device="cuda", gpu_preview=names), gpu, dtype, []))

    headway = ours(previews)
    kernels = {"Headway": headway} | ({"no previews": ours("")} if previews else {})
    kernels["flash"] = _flash
    kernels["cuDNN"] = partial(_cudnn, SDPBackend.MATH if scale.is_rehearsal else SDPBackend.CUDNN_ATTENTION)
    if importlib.util.find_spec("flashinfer") and not scale.is_rehearsal:
        kernels["FlashInfer"] = _flashinfer  # last, since it may take minutes to compile

    disagreements = []
    for name, kernel in kernels.items():
        for case in map(AttentionCase._make, scale.attention_cases):
            inputs = _inputs(scale, case, gpu, dtype)
            expected = headway(inputs)[0]()
            try:
                calls = kernel(inputs)
                agrees = _agree(calls[0](), expected)
                figure = _microseconds(scale, gpu, calls) if agrees else "disagrees"
            except Exception as error:
                if name == "Headway" or scale.is_rehearsal:
                    raise
                print(f"{name} can't run {case}: {error!r:.300}")
                agrees, figure = True, "can't run"
            disagreements += [] if agrees else [f"{name} on {case}"]
            yield f"{case}/{name}", figure
    if disagreements:
        sys.exit(f"Headway's results differ from those of {'; '.join(disagreements)}.")


def _inputs(scale: Scale, case: AttentionCase, gpu: Gpu, dtype: torch.dtype) -> Inputs:
    torch.manual_seed(0)
    heads, slots = Heads(scale.heads, scale.kv_heads, scale.head_size), case.sequences * case.context
    random = partial(torch.randn, dtype=dtype, device=gpu.device)
    qkv = random(case.sequences * case.queries, (heads.queries + 2 * heads.kv) * heads.size)
    cache = random(slots, 2, heads.kv, heads.size)
    copies = 0 if scale.is_rehearsal else min(COLD_BYTES // cache.nbytes, MAX_COPIES)
    tables = torch.randperm(slots // BLOCK_SIZE, device=gpu.device).view(case.sequences, -1)
    return Inputs(case, heads, qkv, [cache, *(cache.clone() for _ in range(copies))], tables)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Row by row, so that one wrong token can't hide. NaN disagrees."""
    actual, expected = actual.reshape(expected.shape).float(), expected.float()
    return bool(((actual - expected).norm(dim=1) < TOLERANCE * expected.norm(dim=1)).all())


def _microseconds(scale: Scale, gpu: Gpu, calls: list[Call]) -> float:
    """For one call, replayed from a graph: launching a small kernel takes longer than running it."""
    (replay,) = gpu.record([lambda: [call() for call in calls][-1]])
    replays = 1 if scale.is_rehearsal else REPLAYS
    return 1e6 * median_seconds(scale, lambda: [replay() for _ in range(replays)]) / replays / len(calls)


def _headway(backend: Backend, inputs: Inputs) -> list[Call]:
    (sequences, queries, context), tables = inputs.case, inputs.tables
    positions = torch.arange(context - queries, context, device=tables.device)
    slots = tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    row_starts = torch.arange(sequences + 1, device=tables.device) * queries
    if queries == 1:  # in the server's graphs, a table has room for the longest context
        tables = torch.nn.functional.pad(tables, (0, MAX_POSITIONS // BLOCK_SIZE - tables.shape[1]))
    batch = AttentionMetadata(positions.repeat(sequences), slots.flatten(), row_starts, tables, BLOCK_SIZE)
    layer = Attention(inputs.heads, angles=torch.empty(0))
    caches = (cache.view(torch.uint8).view(len(cache) // BLOCK_SIZE, -1) for cache in inputs.caches)
    return [partial(backend.attend, inputs.qkv, cache, layer, batch) for cache in caches]


def _flash(inputs: Inputs) -> list[Call]:
    _, queries, context = inputs.case
    mask = causal_lower_right(queries, context) if queries > 1 else None
    return _sdpa(SDPBackend.FLASH_ATTENTION, inputs, attn_mask=mask)


def _cudnn(backend: SDPBackend, inputs: Inputs) -> list[Call]:
    _, queries, context = inputs.case
    if queries in (1, context):
        return _sdpa(backend, inputs, is_causal=queries > 1)
    # Through torch, cuDNN's causal mask starts at the first key. So a later chunk needs its mask as a tensor.
    mask = inputs.qkv.new_full((queries, context), -torch.inf).triu(context - queries + 1)
    return _sdpa(backend, inputs, attn_mask=mask)


def _sdpa(backend: SDPBackend, inputs: Inputs, **masking: object) -> list[Call]:
    """It can't read a paged cache, so it gets the keys and values gathered beforehand, which is an easier task."""
    queries = inputs.queries.unflatten(0, (inputs.case.sequences, -1)).transpose(1, 2)

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(queries, keys, values, enable_gqa=True, **masking).transpose(1, 2)

    def gathered(cache: Tensor) -> Tensor:
        """[2, sequences, KV heads, context, head size]"""
        return cache.unflatten(0, (-1, BLOCK_SIZE))[inputs.tables].flatten(1, 2).permute(2, 0, 3, 1, 4).contiguous()

    return [partial(attend, *gathered(cache)) for cache in inputs.caches]


def _flashinfer(inputs: Inputs) -> list[Call]:
    """It reads the same blocks as we do. Its plan, which a server would make once in each step, isn't timed."""
    import flashinfer

    (sequences, queries, _), heads, tables = inputs.case, inputs.heads, inputs.tables.int()
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=tables.device)
    pages = starts * tables.shape[1], tables.flatten(), torch.full_like(starts[1:], BLOCK_SIZE)
    shape = heads.queries, heads.kv, heads.size, BLOCK_SIZE
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=tables.device)
    if queries == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*pages, *shape, q_data_type=inputs.qkv.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(starts * queries, *pages, *shape, causal=True, q_data_type=inputs.qkv.dtype)
    rows = inputs.queries
    return [partial(wrapper.run, rows, cache.unflatten(0, (-1, BLOCK_SIZE)).unbind(2)) for cache in inputs.caches]


if __name__ == "__main__":
    run_stage(attention)
