"""Chooses the device, the weights' type and the back end."""

import importlib.util
import logging
import os
import sys
from pathlib import Path

import torch

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.models.spec import ModelSpec
from headway.engine.process.messages import Log
from headway.engine.weights.gguf_names import is_gguf
from headway.engine.weights.loader import name_of
from headway.engine.weights.rounding import ROUNDINGS, Rounding
from headway.engine.weights.tensors import QuantizedFormat
from headway.errors import StartupError
from headway_kernels import fp8
from headway_kernels.backend import Backend
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import default_build, usable_builds
from headway_kernels.gpu import CudaGpu, Gpu, InterpretedGpu
from headway_kernels.reference import ReferenceBackend

REINSTALL = "Install a C++ compiler and Python's headers, then reinstall Headway."
FALLBACK_WARNING = (
    "*** THE CPU KERNELS WERE NOT COMPILED. *** The torch reference back end is several times slower, and a "
    f"request's answer may depend on what else is running. {REINSTALL}"
)


def find_gpu(config: EngineConfig, log: Log) -> Gpu | None:
    """The GPU to run on, or None for the CPU."""
    if config.device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        return InterpretedGpu()
    if config.device != "cpu" and config.kernels == "auto":
        obstacle = _obstacle_to_cuda()
        if not obstacle:
            return CudaGpu()
        if config.device == "cuda":
            raise StartupError(f"--device cuda can't be used: {obstacle}.")
        if torch.cuda.is_available():
            log.append((logging.WARNING, f"Running on the CPU, because {obstacle}."))
    if config.gpu_memory_utilization is not None:
        log.append(
            (logging.WARNING, "On the CPU, --kv-cache-memory-bytes sizes the cache, not --gpu-memory-utilization.")
        )
    return None


def find_other_gpus(config: EngineConfig, gpu: Gpu | None) -> list[int | None]:
    """For each rank after the first, the index of its GPU, if it has a real one."""
    ranks = config.tensor_parallel_size
    if ranks > 1 and not (sys.platform == "linux" and torch.distributed.is_available()):
        raise StartupError("--tensor-parallel-size above 1 needs Linux, and a build of torch with torch.distributed.")
    if ranks == 1 or not isinstance(gpu, CudaGpu):
        return [None] * (ranks - 1)
    if (visible := torch.cuda.device_count()) < ranks:
        raise StartupError(f"--tensor-parallel-size {ranks} needs as many GPUs, but torch finds {visible}.")
    if not torch.distributed.is_nccl_available():
        raise StartupError("--tensor-parallel-size above 1 needs NCCL on GPUs, which this build of torch lacks.")
    return [(gpu.device.index + rank) % visible for rank in range(1, ranks)]


def check_deterministic(config: EngineConfig, spec: ModelSpec, gpu: Gpu | None) -> None:
    """Refuses --deterministic where a GPU would run code whose bits depend on the batch."""
    if not (gpu and config.deterministic):
        return
    if config.tensor_parallel_size > 1:
        obstacle = "with --tensor-parallel-size above 1: NCCL orders its sums by the batch's size"
    elif not spec.family.native:
        obstacle = (
            f"for models of type {spec.config.model_type!r}: they run as transformers' code, "
            "whose norms order their sums by the batch's size"
        )
    else:
        return
    raise StartupError(f"On a GPU, --deterministic can't be used {obstacle}. Leave it out, or pass --device cpu.")


def choose_dtype(
    config: EngineConfig, stored: torch.dtype, gpu: Gpu | None, *, overflows_float16: bool = False
) -> torch.dtype:
    """The weights' type. On a GPU, activations have it too. On the CPU they are float32, so any will do."""
    wanted: torch.dtype = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    if not gpu:
        return wanted
    usable, where = gpu.dtypes, f"on {gpu.name}"
    if overflows_float16 and torch.bfloat16 in usable:
        usable, where = (torch.bfloat16,), f"{where} for this model, whose activations overflow float16"
    if wanted in usable:
        return wanted
    if config.dtype == "auto":
        return usable[0]
    raise StartupError(f"--dtype must be {' or '.join(map(name_of, usable))} {where}, not {config.dtype}.")


def choose_rounding(config: EngineConfig, model: Path, stored: QuantizedFormat | None) -> Rounding | None:
    """What --quantization does to the weights as they load. For a quantised checkpoint, it only has to agree."""
    if not (name := config.quantization) or (stored and name in stored.methods):
        return None
    if name == "gguf" and is_gguf(model):  # even one of plain numbers
        return None
    if stored:
        raise StartupError(
            f"--quantization {name} doesn't agree with the checkpoint, whose weights are in {stored.description}. "
            "Leave it out: no flag is needed."
        )
    if name not in ROUNDINGS:
        raise StartupError(
            f"--quantization {name} names a format of checkpoints, but these weights aren't quantised. "
            f"Leave it out, or round the weights with one of {', '.join(ROUNDINGS)}."
        )
    return ROUNDINGS[name]


def open_backend(config: EngineConfig, gpu: Gpu | None, dtype: torch.dtype, log: Log) -> Backend:
    if gpu:
        from headway_kernels.cuda.backend import CudaBackend  # imported late: CPU installs have no Triton

        torch.set_num_threads(threads_of_a_rank(config, 1))  # the host only copies small tensors
        return CudaBackend(
            gpu,
            dtype,
            deterministic=config.deterministic,
            splits_by_length=config.previews("key-splits"),
            fp8_cache=config.kv_cache_dtype == "fp8",
        )
    threads = threads_of_a_rank(config, host.usable_cores())
    if config.kernels == "reference":
        if config.deterministic:
            log.append(
                (logging.WARNING, "With --kernels reference, answers depend on the load despite --deterministic.")
            )
        return ReferenceBackend(threads, fp8.DTYPE if config.kv_cache_dtype == "fp8" else torch.float16)
    if config.kv_cache_dtype == "fp8":
        raise StartupError(
            "The CPU kernels have no FP8 cache. Leave out --kv-cache-dtype fp8, run on a GPU, "
            "or pass --kernels reference, which is several times slower."
        )
    if config.kernels == "auto":
        if build := default_build(dtype):
            return CpuBackend(build, threads)
        log.append((logging.WARNING, FALLBACK_WARNING))
        return ReferenceBackend(threads)
    if config.kernels not in (usable := usable_builds()):
        reason = (
            "This processor doesn't run them, or the compiler was too old."
            if usable
            else f"They were not compiled. {REINSTALL}"
        )
        raise StartupError(f"The {config.kernels} kernels can't be used. {reason}")
    return CpuBackend(config.kernels, threads)


def threads_of_a_rank(config: EngineConfig, default: int) -> int:
    """Every rank gets the same number, since they wait for the slowest."""
    return max(1, (config.num_threads or default) // config.tensor_parallel_size)


def _obstacle_to_cuda() -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU with a working driver"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the kernels need compute capability 8.0 or later, which the {torch.cuda.get_device_name()} lacks"
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    return None
