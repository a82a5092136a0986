"""Keys that are split by their number: under the interpreter, or with --gpu on a GPU."""

import pytest
from attention_cases import assert_rows_close, attend_on_device, make_layer, random_context
from traffic import record_calls

from headway_kernels.layers import Heads
from headway_kernels.reference import ReferenceBackend

HEADS = Heads(6, 2, 40)


def singles(*lengths):
    return [(length - 1, length) for length in lengths]


@pytest.mark.parametrize(
    ("spans", "window", "shares", "parts"),
    [
        (singles(1400), None, 12, [11]),
        (singles(1, 128, 129), None, 8, [0, 0, 2]),
        (singles(20, 1100, 100, 200), None, 5, [0, 3, 0, 0]),
        (singles(300, 300, 300), None, 2, [0, 0, 0]),
        ([(999, 1000), (300, 320), (499, 500)], 200, 8, [2, 2]),
    ],
    ids=["long", "short", "one long among short", "a batch that fills the GPU", "a window, and a chunk between"],
)
def test_splits_follow_the_lengths_and_merge_to_the_reference(
    open_cuda, monkeypatch, dtype, spans, window, shares, parts
):
    from headway_kernels.cuda.attention import launcher

    cuda, reference, layer = open_cuda(splits_by_length=True), ReferenceBackend(1, dtype), make_layer(HEADS, window)
    cuda._attention._programs_at_once = shares * HEADS.kv  # so that the splits don't depend on the GPU's size
    merges = record_calls(monkeypatch, launcher, "_merge_parts")
    qkv, cache, batch = random_context(reference, HEADS, spans, dtype)
    actual = attend_on_device(cuda, qkv, cache, layer, batch)
    assert_rows_close(actual, reference.attend(qkv.float(), cache, layer, batch), dtype)
    (((_, _, part_ranges), *_),) = merges
    assert part_ranges.cpu()[batch.row_starts.diff() == 1, 1].tolist() == parts


@pytest.mark.parametrize("option", ["splits_by_length", "deterministic"])
def test_more_sequences_than_a_program_counts_at_once(open_cuda, monkeypatch, dtype, option):
    import triton.language as tl

    from headway_kernels.cuda.attention import key_splits

    cuda, reference, layer = open_cuda(**{option: True}), ReferenceBackend(1, dtype), make_layer(Heads(2, 1, 16))
    cuda._attention._programs_at_once = 12
    lengths = [600, 3, 530, 70, 1030]
    if cuda.device.type == "cuda":
        lengths, cuda._attention._programs_at_once = lengths * 60, 1000
    else:  # the interpreter would take a minute over hundreds
        monkeypatch.setattr(key_splits, "SEQUENCES_AT_ONCE", tl.constexpr(2))
    qkv, cache, batch = random_context(reference, layer.heads, singles(*lengths), dtype)
    actual = attend_on_device(cuda, qkv, cache, layer, batch)
    assert_rows_close(actual, reference.attend(qkv.float(), cache, layer, batch), dtype)
