"""Cases for any back end's attention variants, gated delta rule and experts. The reference is their oracle."""

import random

import torch
from attention_cases import poisoned_blocks

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels.backend import Experts
from headway_kernels.layers import GELU_TANH, SILU, Activation, DeltaHeads, GatedDelta, Heads, Routing

# Arguments of `make_layer`.
ATTENTION_VARIANTS = {
    "gated, rotated in part": (Heads(6, 2, 40), {"gated": True, "rotary": 10, "norms": True}),
    "sinks": (Heads(8, 2, 24), {"extras": ["sinks"], "window": 20}),
    "scaled by position": (Heads(4, 2, 24), {"extras": ["query_scales"], "scale": 0.1}),
    "heads of 512": (Heads(2, 1, 512), {"value_norm": True, "norms": True, "scale": 0.03}),
    "latent": (Heads(5, 1, 56, latent=48), {"rotary": 8, "scale": 0.2}),
}
ACTIVATIONS = {"silu": SILU, "gelu": GELU_TANH, "clamped": Activation(slope=1.702, offset=1, limit=0.8)}
DELTA_HEADS = DeltaHeads(2, 4, 12, 20, taps=4), DeltaHeads(1, 1, 128, 128, taps=2)


def routings(experts, device="cpu"):
    """For a number of experts that is a multiple of 4, and at least 8."""
    bias, scales = torch.rand(2, experts, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "softmax": Routing(2),
        "as scored": Routing(3, normalise=False),
        "in groups": Routing(3, sigmoid=True, bias=bias - 0.9, groups=4, top_groups=2, scales=scales + 1),
    }


def make_experts(ops, count, hidden, width, *, activation=SILU, biased=False, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)

    def weight(*shape):
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(ops.device, dtype)

    def bias(size):
        return 4 * weight(size).float() if biased else None

    ups = [
        ops.pack_gated(weight(width, hidden), weight(width, hidden), bias(2 * width), activation) for _ in range(count)
    ]
    return Experts(
        ops.stack(ups), ops.stack([ops.pack(weight(hidden, width), bias=bias(hidden)) for _ in range(count)])
    )


def make_delta_layer(heads, device="cpu"):
    """The second layer of a state."""
    generator = torch.Generator().manual_seed(0)
    sizes = (heads.taps, heads.channels), heads.values, heads.values, heads.value_size
    convolution, rates, biases, norm = (torch.randn(size, generator=generator).to(device) for size in sizes)
    return GatedDelta(heads, heads.state_rows, convolution, -0.1 * rates.exp(), biases, norm, 1e-3)


def delta_in_steps(ops, layer, sequences, seed, longest_chunk):
    """Returns the outputs for all tokens. Like a draft, a chunk may run past the state that the next goes on from."""
    rng, heads = random.Random(seed), layer.heads
    block_bytes = 64 * (heads.state_rows * heads.value_size // 40 + 1)
    blocks_each = 2 * heads.state_rows // heads.rows_in(block_bytes) + 1
    free = rng.sample(range(count := 3 * len(sequences) * blocks_each), count)
    rooms = [[tuple(free.pop() for _ in range(blocks_each)) for _ in range(3)] for _ in sequences]
    cache, outputs = poisoned_blocks(ops, count, block_bytes), [[] for _ in sequences]
    while unfinished := [index for index, rows in enumerate(sequences) if len(outputs[index]) < len(rows)]:
        chunks = []
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start, (state, kept, other) = len(outputs[index]), rooms[index]
            end = min(start + rng.choice([1, rng.randint(1, longest_chunk)]), len(sequences[index]))
            position = rng.choice([end, rng.randint(start + 1, end)])
            saves = ((position, kept), (end, other))[: 1 + (position < end)]
            chunk = Chunk(index, start, (0,) * (end - start), (0,) * end, False, state=state * bool(start), saves=saves)
            chunks, rooms[index] = [*chunks, chunk], [kept, other, state]
        projected = torch.cat([sequences[each.sequence_id][each.start : each.end] for each in chunks]).to(ops.device)
        batch = make_batch(chunks, 16, blocks_each).moved(lambda tensor: tensor.to(ops.device))
        rows = ops.gated_delta(projected, cache, layer, batch).cpu().split([len(each.token_ids) for each in chunks])
        for chunk, own in zip(chunks, rows, strict=True):
            outputs[chunk.sequence_id] += own[: chunk.saves[0][0] - chunk.start]
    return torch.stack([row for rows in outputs for row in rows]).float()
