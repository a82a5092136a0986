"""Random transfers and writes on a KV cache, with plain lists as their oracle."""

import torch

from headway.scheduling.plan import StepPlan, Transfer


def random_transfers(rng, blocks, host_blocks, longest_run):
    """Runs in either direction, of neighbours or of scattered blocks, which may come more than once."""
    transfers = []
    for _ in range(rng.randint(1, 4)):
        to_host, count, first = rng.random() < 0.5, rng.randint(1, longest_run), rng.randrange(host_blocks)
        neighbours = [number % host_blocks for number in range(first, first + count)]
        numbers = rng.choice([neighbours, rng.choices(range(host_blocks), k=count)])
        transfers += (Transfer(rng.randrange(blocks), number, to_host) for number in numbers)
    return transfers


def queue_block_traffic(cache, rng, compute, *, host_blocks, longest_run, steps):
    """Returns what each step will have read once the device is done, and what it should have.

    `compute` queues a function's operations as a step's. Each write fills a block with a number of its own.
    """
    blocks = cache.scratch_block
    layers = [layer.memory.view(torch.int16)[:blocks] for layer in cache.layers]
    on_device, on_host, seen, expected = [0] * blocks, [None] * host_blocks, [], []

    def write(block):
        on_device[block] = value = rng.randrange(30_000)
        compute(lambda: [layer[block].fill_(value + index) for index, layer in enumerate(layers)])

    def read():
        values = torch.stack([layer - index for index, layer in enumerate(layers)])
        seen.append(torch.stack([values.amin(dim=(0, 2)), values.amax(dim=(0, 2))]))

    for block in range(blocks):
        write(block)
    for step in range(steps):
        filling = [Transfer(number % blocks, number, True) for number in range(host_blocks)]
        transfers = random_transfers(rng, blocks, host_blocks, longest_run) if step else filling
        cache.transfer(StepPlan((cache.scratch_chunk(1),), tuple(transfers)))
        for each in transfers:
            if each.to_host:
                on_host[each.host_block] = on_device[each.block]
            else:
                on_device[each.block] = on_host[each.host_block]
        if rng.random() < 0.7:  # else the step is dropped
            compute(read)
            expected.append([list(on_device)] * 2)
            for block in rng.sample(range(blocks), blocks // 2):
                write(block)
    return seen, expected
