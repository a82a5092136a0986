"""Drives any back end's attention through ragged batches, shuffled blocks and a poisoned cache."""

import itertools
import random

import torch

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels.layers import Attention

SLOTS = 1440


def make_layer(heads, window=None, norms=False, softcap=None, device="cpu", rotary=None, extras=(), **settings):
    """`extras` names the optional tensors to make up."""
    generator = torch.Generator().manual_seed(0)
    angles = torch.rand(SLOTS, (rotary or heads.size) // 2, generator=generator) * 6
    query_norm, key_norm = (torch.randn(heads.size, generator=generator).to(device) if norms else None for _ in "qk")
    angles = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    tensors = {
        "sinks": torch.randn(heads.queries, generator=generator) * 3,
        "query_scales": torch.rand(SLOTS, generator=generator) + 0.5,
    }
    settings |= {name: tensors[name].to(device) for name in extras}
    return Attention(heads, angles, window, query_norm, key_norm, 1e-3, softcap, **settings)


def random_sequences(heads, lengths=(1, 16, 17, 70, 150), gated=False):
    return [
        torch.randn(length, (heads.queries * (1 + gated) + heads.cached_vectors) * heads.size) for length in lengths
    ]


def poisoned_blocks(ops, blocks, size):
    """Every number is NaN, of whatever type. The blocks aren't neighbours, as where layers share them."""
    stride = size + -size % 64 + 128
    return ops.allocate_cache(blocks * stride).fill_(255).view(blocks, stride)[:, 64 : 64 + size]


def poisoned_cache(ops, heads, slots, block_size=16):
    return poisoned_blocks(ops, slots // block_size, block_size * ops.kv_bytes_per_slot(heads))


def assert_rows_close(actual, expected, dtype):
    """Each row by itself, so that one wrong token can't hide among the right ones. NaN fails."""
    errors = (actual.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 3 * torch.finfo(dtype).eps


def random_context(reference, heads, spans, dtype):
    """Queries, a cache of random keys and values in shuffled blocks, and a batch with a chunk for each (start, end)."""
    free = torch.randperm(sum(end // 16 + 1 for _, end in spans)).tolist()
    cache, chunks = poisoned_cache(reference, heads, len(free) * 16), []
    for start, end in spans:
        table = [free.pop() for _ in range(0, end, 16)]
        slots = make_batch([Chunk(0, 0, (0,) * end, table, False)], 16).slots
        vectors = torch.randn(end, heads.cached_vectors, heads.size) * 2
        cache.unflatten(1, (16, -1))[slots // 16, slots % 16] = reference._encode(vectors, heads)
        chunks.append(Chunk(0, start, (0,) * (end - start), table, False))
    batch = make_batch(chunks, 16)
    return (
        torch.randn(len(batch.positions), (heads.queries + heads.cached_vectors) * heads.size).to(dtype),
        cache,
        batch,
    )


def attend_on_device(ops, qkv, cache, layer, batch):
    device = ops.device
    return ops.attend(qkv.to(device), cache.to(device), layer, batch.moved(lambda tensor: tensor.to(device))).cpu()


def attend_in_steps(ops, layer, sequences, block_size, seed, longest_chunk):
    """Returns the outputs for all tokens, sequence by sequence."""
    rng = random.Random(seed)
    cache = poisoned_cache(ops, layer.heads, SLOTS, block_size)
    free = iter(rng.sample(range(SLOTS // block_size), SLOTS // block_size))
    tables = [tuple(itertools.islice(free, len(qkv) // block_size + 1)) for qkv in sequences]
    outputs = [[] for _ in sequences]
    while unfinished := [index for index, qkv in enumerate(sequences) if len(outputs[index]) < len(qkv)]:
        chunks = []
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start = len(outputs[index])
            count = min(rng.choice([1, rng.randint(1, longest_chunk)]), len(sequences[index]) - start)
            chunks.append(Chunk(index, start, (0,) * count, tables[index], samples=False))
        qkv = torch.cat([sequences[chunk.sequence_id][chunk.start : chunk.end] for chunk in chunks]).to(ops.device)
        batch = make_batch(chunks, block_size).moved(lambda tensor: tensor.to(ops.device))
        ops.rotate_and_cache(qkv, cache, layer, batch)
        rows = iter(ops.attend(qkv, cache, layer, batch).cpu())
        for chunk in chunks:
            outputs[chunk.sequence_id] += itertools.islice(rows, len(chunk.token_ids))
    return torch.stack([row for rows in outputs for row in rows]).float()
