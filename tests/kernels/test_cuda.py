"""Each Triton kernel against the torch reference: under the interpreter, or with --gpu on a GPU."""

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
from layer_cases import ACTIVATIONS

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels.layers import GELU_TANH, SIGMOID, Heads
from headway_kernels.reference import ReferenceBackend


@pytest.fixture
def cuda(open_cuda):
    return open_cuda()


@pytest.fixture
def reference(dtype):
    return ReferenceBackend(threads=1, kv_dtype=dtype)


@pytest.mark.parametrize("size", [72, 5000])
def test_norm_matches_the_reference(cuda, reference, dtype, size):
    x, residual = (torch.randn(2, 5, size) * 300).to(dtype).float()  # their squares overflow float16
    weight = torch.randn(size)
    ours = x.to(cuda.device, dtype), residual.to(cuda.device, dtype)
    cuda.add_rms_norm(*ours, weight.to(cuda.device), 0.01)
    reference.add_rms_norm(x, residual, weight, 0.01)
    assert_rows_close(torch.cat(ours), torch.cat([x, residual]), dtype)


def test_norm_without_a_residual_changes_only_its_part_of_the_rows(cuda, reference, dtype):
    x, weight = torch.randn(3, 100).to(dtype).float(), torch.randn(72)
    ours = x.to(cuda.device, dtype)
    cuda.add_rms_norm(ours[:, 8:80], None, weight.to(cuda.device), 0.01)
    reference.add_rms_norm(x[:, 8:80], None, weight, 0.01)
    assert_rows_close(ours, x, dtype)


@pytest.mark.parametrize(("width", "activation"), [(1, SIGMOID), (1100, GELU_TANH)], ids=["by row", "by element"])
def test_gate_matches_the_reference(cuda, reference, dtype, width, activation):
    x, gates = torch.randn(3, 1100).to(dtype).float(), torch.randn(3, 2 * width).to(dtype)
    ours = x.to(cuda.device, dtype)
    cuda.apply_gate(ours, gates.to(cuda.device)[:, width:], activation)
    reference.apply_gate(x, gates.float()[:, width:], activation)
    assert_rows_close(ours, x, dtype)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(("columns", "activation"), [(100, "clamped"), (100, "gelu"), (2500, "silu")])
def test_products_and_activation_match_the_reference(cuda, reference, dtype, columns, activation):
    x, gate, up, bias = (torch.randn(shape).to(dtype) for shape in [(5, 24), (columns, 24), (columns, 24), columns])

    def run(ops, x, gate, up, bias):
        gated = ops.pack_gated(gate, up, torch.cat([bias, -bias]), ACTIVATIONS[activation])
        return torch.cat([ops.linear(x, ops.pack(gate, bias=bias)), ops.gated_linear(x, gated)])

    actual = run(cuda, *(tensor.to(cuda.device) for tensor in (x, gate, up, bias)))
    assert_rows_close(actual, run(reference, x.float(), gate, up, bias), dtype)


@pytest.mark.parametrize(
    ("heads", "options", "block_size"),
    [
        (Heads(8, 2, 128), {}, 16),
        (Heads(7, 1, 64), {"window": 21, "norms": True}, 48),
        (Heads(2, 2, 80), {"window": 100, "softcap": 1.5}, 16),
        (Heads(2, 1, 256), {"softcap": 30.0, "norms": True}, 32),
    ],
    ids=str,
)
def test_attention_matches_the_reference(cuda, reference, dtype, heads, options, block_size):
    sequences = [qkv.to(dtype) for qkv in random_sequences(heads, lengths=(1, 17, 40, 150))]
    actual = attend_in_steps(cuda, make_layer(heads, device=cuda.device, **options), sequences, block_size, 0, 90)
    exact = [qkv.float() for qkv in sequences]
    assert_rows_close(actual, attend_in_steps(reference, make_layer(heads, **options), exact, block_size, 0, 90), dtype)


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(("lengths", "splits"), [((3000,), 32), ((1, 65, 900), 3), ((5, 200), 1)], ids=str)
def test_split_keys_merge_to_the_reference(cuda, reference, dtype, lengths, splits, window):
    cuda._attention._programs_wanted = splits * len(lengths)  # so that the splits don't depend on the GPU's size
    layer = make_layer(Heads(4, 1, 64), window)
    qkv, cache, batch = random_context(reference, layer.heads, [(length - 1, length) for length in lengths], dtype)
    actual = attend_on_device(cuda, qkv, cache, layer, batch)
    assert_rows_close(actual, reference.attend(qkv.float(), cache, layer, batch), dtype)


@pytest.mark.parametrize("options", [{}, {"deterministic": True, "fp8_cache": True}], ids=str)
def test_offsets_past_two_to_the_31_elements(open_cuda, dtype, options):
    cuda, heads = open_cuda(**options), Heads(4, 2, 128)
    layer, far_block = make_layer(heads, device=cuda.device), 2**31 // (16 * 2 * 2 * 128) + 1
    # On the host, only the pages that are touched count.
    cache = cuda.allocate_cache((far_block + 2) * 16 * cuda.kv_bytes_per_slot(heads)).view(far_block + 2, -1)
    (qkv,) = random_sequences(heads, lengths=[20])
    outputs = []
    for table in [(1, 0), (far_block + 1, far_block)]:
        for start, end in [(0, 19), (19, 20)]:
            batch = make_batch([Chunk(0, start, (0,) * (end - start), table, False)], 16)
            batch, rows = batch.moved(lambda tensor: tensor.to(cuda.device)), qkv[start:end].to(cuda.device, dtype)
            cuda.rotate_and_cache(rows, cache, layer, batch)
            outputs.append(cuda.attend(rows, cache, layer, batch))
    assert torch.equal(cache[1], cache[-1])
    assert torch.equal(torch.cat(outputs[:2]), torch.cat(outputs[2:]))
