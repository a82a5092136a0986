"""LoRA's kernels against the torch reference: under the interpreter, or with --gpu on a GPU."""

import pytest
import torch
from attention_cases import assert_rows_close

from headway_kernels.backend import LowRank
from headway_kernels.metadata import NO_ADAPTER
from headway_kernels.reference import ReferenceLoraSlots


def adapter(dtype, inputs, widths, ranks):
    def low_rank(rank, outputs):
        return LowRank((torch.randn(rank, inputs) / 16).to(dtype), torch.randn(outputs, rank).to(dtype))

    return [low_rank(rank, width) if rank else None for rank, width in zip(ranks, widths, strict=True)]


def put(slot, parts, *holders):
    for slots in holders:
        slots.put(slot, parts and slots.pack(parts))


@pytest.mark.usefixtures("invariant_dot")
@pytest.mark.parametrize(
    ("inputs", "widths", "max_rank", "ranks", "rows"),
    [(520, (140, 17, 9), 16, [(8, 0, 3), (0, 16, 0)], 35), (64, (32,), 512, [(512,), (33,)], 5)],
    ids=["three parts", "high ranks"],
)
def test_each_row_gets_its_own_adapters_update_with_the_same_bits_in_any_batch(
    open_cuda, dtype, inputs, widths, max_rank, ranks, rows
):
    cuda, reference = open_cuda(), ReferenceLoraSlots(widths)
    slots = cuda.allocate_lora(inputs, widths, 3, max_rank)
    for slot, own in enumerate(ranks):
        put(slot, adapter(dtype, inputs, widths, own), slots, reference)
    x, row_slots = torch.randn(rows, inputs).to(dtype), torch.arange(rows) % 4 + NO_ADAPTER
    expected, updated = reference.apply(x.float(), row_slots), (row_slots == 0) | (row_slots == 1)
    x, row_slots = x.to(cuda.device), row_slots.to(cuda.device)
    whole = slots.apply(x, row_slots).cpu()
    assert_rows_close(whole[updated], expected[updated], dtype)
    assert not whole[expected == 0].any()
    assert torch.equal(slots.apply(x[2:3], row_slots[2:3]).cpu(), whole[2:3])


def test_graph_sees_what_a_slot_holds_now_and_nothing_of_before(gpu, open_cuda, dtype):
    slots, reference = open_cuda().allocate_lora(32, (16, 16), 1, 16), ReferenceLoraSlots((16, 16))
    x, row_slots = torch.randn(2, 32).to(gpu.device, dtype), torch.zeros(2, dtype=torch.int64, device=gpu.device)
    (replay,) = gpu.record([lambda: slots.apply(x, row_slots)])
    put(0, [LowRank(torch.full((16, 32), torch.nan), torch.full((16, 16), torch.nan))] * 2, slots)
    put(0, adapter(dtype, 32, (16, 16), (0, 3)), slots, reference)
    assert_rows_close(replay(), reference.apply(x.cpu().float(), row_slots.cpu()), dtype)
    put(0, None, slots)
    assert not replay().any()


@pytest.mark.parametrize(("inputs", "width", "rank"), [(32, 16, 9), (31, 16, 8), (32, 17, 8)])
def test_adapter_that_doesnt_fit_is_refused(open_cuda, dtype, inputs, width, rank):
    with pytest.raises(ValueError, match="don't fit 32 inputs, 16 outputs and a rank of at most 8"):
        open_cuda().allocate_lora(32, (16,), 1, 8).pack(adapter(dtype, inputs, [width], [rank]))
