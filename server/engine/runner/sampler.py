"""Builds the sampler for a GPU."""

from headway.engine.config import EngineConfig
from headway.sampling.batched import BatchSampler
from headway_kernels.gpu import Gpu


def open_sampler(config: EngineConfig, gpu: Gpu, vocab_size: int, slots: int) -> BatchSampler:
    return BatchSampler(gpu.upload)
