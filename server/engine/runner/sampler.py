"""Builds a runner's sampler, from NumPy's or torch's operations or from our kernels."""

from functools import partial

from headway.engine.config import EngineConfig
from headway.engine.runner.base import score_table
from headway.engine.runner.cpu import SampleRows
from headway.sampling import in_torch
from headway.sampling.batched import BatchSampler
from headway.sampling.sampler import choose_rows, sample_rows
from headway.sampling.token_table import TokenTable
from headway_kernels.backend import Backend
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import Gpu


def open_cpu_sampler(backend: Backend) -> SampleRows:
    return partial(sample_rows, choose=backend.choose if isinstance(backend, CpuBackend) else choose_rows)


def open_sampler(config: EngineConfig, gpu: Gpu, vocab_size: int, slots: int) -> BatchSampler:
    table = TokenTable(gpu.device, vocab_size, slots)
    # torch chooses the order of its sums, and of tied tokens, by the shape of the batch.
    if not (config.previews("sampler") or config.deterministic):
        return BatchSampler(gpu.upload, table, in_torch.choose_tokens, score_table)

    from headway_kernels.cuda import logprobs, sampling  # imported late: CPU installs have no Triton

    return BatchSampler(
        gpu.upload, table, lambda logits, tensors, _: sampling.choose_tokens(logits, *tensors), logprobs.score_table
    )
