"""The batch-invariant kernels give the same bits in any batch: under the interpreter, or with --gpu on a GPU."""

import random

import pytest
import torch
from attention_cases import (
    assert_rows_close,
    attend_in_steps,
    attend_on_device,
    make_layer,
    random_context,
    random_sequences,
)
from traffic import record_calls

from headway_kernels.layers import Heads
from headway_kernels.metadata import AttentionMetadata
from headway_kernels.reference import ReferenceBackend

pytestmark = pytest.mark.usefixtures("invariant_dot")


@pytest.fixture
def launcher(gpu):
    from headway_kernels.cuda.attention import launcher

    return launcher


@pytest.fixture
def cuda(open_cuda):
    return open_cuda(deterministic=True)


def test_product_matches_the_reference_with_the_same_bits_in_every_tiling(cuda, dtype):
    from headway_kernels.cuda.products.matmul import TILINGS

    rows, outputs, inputs = (2050, 4100, 4112) if cuda.device.type == "cuda" else (260, 130, 200)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(rows, inputs), (outputs, inputs), outputs])
    matrix = cuda.pack(weight.to(cuda.device), bias=bias.to(cuda.device))
    first, *others = (cuda._matmul.linear(x.to(cuda.device), matrix, tiling) for tiling in TILINGS)
    assert_rows_close(first, x.float() @ weight.float().T + bias, dtype)
    assert [torch.equal(first, other) for other in others] == [True] * len(others)


def test_row_has_the_same_bits_in_any_batch_through_norm_and_products(cuda, dtype):
    rows, size = (2048, 2048) if cuda.device.type == "cuda" else (70, 72)
    x, gate, up, down = (torch.randn(count, size).to(cuda.device, dtype) for count in (rows, size, size, size))
    gate_up, down, weight = cuda.pack_gated(gate / 8, up / 8), cuda.pack(down / 8), x[0].float()

    def mlp(x):
        cuda.add_rms_norm(x, torch.zeros_like(x), weight, 0.01)
        return cuda.linear(cuda.gated_linear(x, gate_up), down)

    together, rng = mlp(x.clone()), random.Random(0)
    for count in (1, 2, 17, rows // 2):
        chosen = rng.sample(range(rows), count)
        assert torch.equal(mlp(x[chosen]), together[chosen])


@pytest.mark.parametrize(
    ("rows", "outputs", "programs"), [(1, 4096, 64), (1, 28672, 448), (128, 4096, 128), (2048, 4096, 256)]
)
def test_tiles_spread_over_an_h100_and_grow_with_the_batch(gpu, rows, outputs, programs):
    from headway_kernels.cuda.products.matmul import choose_tiling

    tiling = choose_tiling(rows, outputs, multiprocessors=132)
    assert -(-rows // tiling.rows) * (outputs // tiling.outputs) == programs


@pytest.mark.parametrize(
    ("heads", "options", "block_size", "fp8_cache"),
    [(Heads(3, 1, 24), {"window": 75, "softcap": 1.5, "norms": True}, 48, False), (Heads(4, 1, 64), {}, 16, True)],
    ids=["window", "fp8"],
)
def test_attention_has_the_same_bits_in_any_batches_and_chunks(
    launcher, open_cuda, monkeypatch, dtype, heads, options, block_size, fp8_cache
):
    monkeypatch.setattr(launcher, "INVARIANT_SPAN_KEYS", 64)
    cuda = open_cuda(deterministic=True, fp8_cache=fp8_cache)
    layer, sequences = make_layer(heads, device=cuda.device, **options), random_sequences(heads, lengths=(2, 170))
    sequences = [qkv.to(dtype) for qkv in sequences]
    first, second = (attend_in_steps(cuda, layer, sequences, block_size, seed, 90) for seed in (1, 2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("window", [None, 700])
def test_query_has_the_same_bits_in_a_chunk_and_however_its_keys_are_split(launcher, cuda, monkeypatch, dtype, window):
    reference, layer = ReferenceBackend(1, dtype), make_layer(Heads(16, 1, 64), window)
    qkv, cache, batch = random_context(reference, layer.heads, [(1534, 1538)], dtype)
    in_a_chunk = attend_on_device(cuda, qkv, cache, layer, batch)
    assert_rows_close(in_a_chunk, reference.attend(qkv.float(), cache, layer, batch), dtype)

    # The chunk's tokens as sequences of their own, which is how drafts run in a graph.
    singles = AttentionMetadata(batch.positions, batch.slots, torch.arange(5), batch.block_tables.repeat(4, 1), 16)
    merges, part_bytes = record_calls(monkeypatch, launcher, "_merge_parts"), 16 * 64 * 4
    for shares, max_parts in [(1, 99), (7, 99), (14, 7)]:
        cuda._attention._programs_at_once = shares
        monkeypatch.setattr(launcher, "MAX_PART_BYTES", max_parts * part_bytes)
        assert torch.equal(attend_on_device(cuda, qkv, cache, layer, singles), in_a_chunk)
    parts = [part_ranges[:, 1].tolist() for (_, _, part_ranges), *_ in merges]
    assert parts == ([[0] * 4, [0, 0, 3, 3], [2, 2, 3, 0]] if window else [[0] * 4, [3, 3, 4, 4], [3, 3, 0, 0]])
