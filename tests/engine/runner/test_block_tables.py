import random

import torch

from headway.engine.runner.batches import make_batch
from headway.engine.runner.block_tables import BlockTables
from headway.scheduling.limits import CacheCosts
from headway.scheduling.plan import Chunk
from headway_kernels.gpu import InterpretedGpu


def test_batches_equal_those_made_afresh_while_sequences_grow_move_and_take_turns():
    rng, tables = (
        random.Random(0),
        BlockTables(InterpretedGpu(), sequences=4, blocks_each=9, block_size=16, costs=CacheCosts()),
    )
    holdings = [[] for _ in range(7)]
    for _ in range(300):
        chunks = []
        for number in rng.sample(range(7), rng.randint(1, 4)):
            if len(holdings[number]) > 6 or rng.random() < 0.1:
                holdings[number] = []
            blocks = holdings[number]
            blocks += rng.choices(range(1000), k=rng.randint(not blocks, 2))
            start = rng.randrange(16 * len(blocks))
            chunks.append(Chunk(number, start, (0,) * rng.randint(1, 16 * len(blocks) - start), blocks, samples=False))
        actual, expected = tables.batch_for(chunks), make_batch(chunks, 16)
        for name in ("positions", "slots", "row_starts"):
            assert torch.equal(getattr(actual, name), getattr(expected, name))
            assert getattr(actual, name).data_ptr() % 16 == 0
        for chunk, row in zip(chunks, actual.block_tables.tolist(), strict=True):
            read = (chunk.end - 1) // 16 + 1
            assert row[:read] == chunk.blocks[:read]


def test_upload_does_not_grow_with_the_sequence():
    gpu, sizes = InterpretedGpu(), []
    gpu.upload = lambda tensor: sizes.append(len(tensor)) or tensor
    for count in (2, 2000):
        tables, blocks = (
            BlockTables(gpu, sequences=1, blocks_each=2001, block_size=16, costs=CacheCosts()),
            list(range(count)),
        )
        tables.batch_for([Chunk(0, 16 * count - 1, (0,), blocks, samples=True)])
        blocks.append(count)
        tables.batch_for([Chunk(0, 16 * count, (0,), blocks, samples=True)])
    assert sizes[1] == sizes[3] < 20
