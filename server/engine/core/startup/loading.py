"""The engine's start-up: from settings to a model's files and weights, and on to a core that is ready for requests."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from headway import host
from headway.engine.config import EngineConfig
from headway.engine.core.engine_core import EngineCore
from headway.engine.core.startup import devices
from headway.engine.core.startup.draft_builder import about_the_draft
from headway.engine.core.startup.draft_vocabulary import check_same_vocabulary
from headway.engine.core.startup.encoder_builder import build_encoder_runner
from headway.engine.core.startup.runner_builder import BuiltRunner, RunnerBuilder
from headway.engine.core.startup.vision_builder import VisionBuilder
from headway.engine.distributed.channel import Channel, FollowerConfig
from headway.engine.distributed.ranks import Coordinator, Follower, Leader, LeaderRunner
from headway.engine.models.config_files import spec_from
from headway.engine.models.loader import check_divisible, check_has_predictor
from headway.engine.models.spec import ModelSpec
from headway.engine.process.messages import EngineInfo, Log
from headway.engine.runner.base import Runner
from headway.engine.weights import checkpoint
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.sources import open_tensors
from headway.engine.weights.tensors import RandomTensors
from headway.errors import StartupError, starting
from headway_kernels.gpu import Gpu

GUESSED_POOLING = (
    "The model has no modules.json that says how it pools, so an embedding is its first token's state. If it was "
    """trained on the mean, pass --pooler-config '{"pooling_type": "MEAN"}'."""
)


class FetchedModel(NamedTuple):
    """A model whose files are at hand."""

    config: EngineConfig  # whose `model`, `revision` and `quantization` are this model's
    folder: Path
    spec: ModelSpec


def load_core(
    config: EngineConfig,
    *,
    overlap: bool | None = None,
    supervised: bool = False,
    on_fetched: Callable[[str], None] = lambda folder: None,
) -> tuple[EngineCore, EngineInfo]:
    """Loads the model, and returns a core that is ready for requests.

    By default, steps overlap on a GPU only: on the CPU, a step occupies the thread that would plan the next.
    A `supervised` process ends as soon as another rank dies. In any other, the next step raises.
    """
    with starting(f"load {config.model!r}"):
        log: Log = []
        gpu = devices.find_gpu(config, log)
        other_gpus = devices.find_other_gpus(config, gpu)

        def check(spec: ModelSpec) -> None:
            if ignored := ", ".join(spec.ignored_rope_settings):
                log.append((logging.WARNING, f"These rope settings in config.json have no effect: {ignored:.200}"))
            if spec.pooling and spec.pooling.is_guess:
                log.append((logging.WARNING, GUESSED_POOLING))
            _check_pooling(config, spec)
            check_divisible(spec, config.tensor_parallel_size)
            devices.check_deterministic(config, spec, gpu)
            if config.speculation and config.speculation.method == "mtp":
                check_has_predictor(spec)

        _, folder, spec = model = _fetch(config, check)
        draft = _fetch_draft(model)
        eos_token_ids = checkpoint.read_eos_token_ids(folder, spec.eos_token_id)
        on_fetched(str(folder))

        if other_gpus:
            settled = replace(config, model=str(folder), revision=None, device="cuda" if gpu else "cpu")
            leader = Leader(settled, supervised=supervised)
            with leader.in_lockstep(StartupError):
                leader.start(other_gpus)
                built, vision = _build_runner(model, draft, gpu, log, leader)
            built = built._replace(runner=LeaderRunner(built.runner, leader))
        else:
            built, vision = _build_runner(model, draft, gpu, log)
        runner, limits, cost, sizes, draft_runner, lora_targets = built
        overlap = gpu is not None and not spec.pooling if overlap is None else overlap
        may_abandon = not other_gpus and (not overlap or config.previews("pieces"))
        core = EngineCore(limits, cost, runner, draft_runner, vision.encoder, overlap=overlap, may_abandon=may_abandon)
        host_blocks = limits.swap.blocks if limits.swap.keeps_prefixes else 0
        return core, EngineInfo(
            folder=str(folder),
            vocab_size=spec.vocab_size,
            max_model_len=sizes.context,
            eos_token_ids=eos_token_ids,
            slots=sizes.slots,
            blocks=limits.blocks,
            cache_bytes=sizes.cache_bytes,
            cached_tokens=int(min(limits.blocks, limits.cache_allowance) + host_blocks) * limits.block_size,
            on_gpu=gpu is not None,
            limits=limits,
            load=core.scheduler.load,
            log=log,
            lora_targets=dict(lora_targets),
            pooling=spec.pooling,
            why_no_images=vision.why_no_images,
        )


def load_follower(start: FollowerConfig, channel: Channel) -> Runner:
    """Loads the partition of a rank other than 0, while rank 0 runs `load_core`."""
    config, folder = start.config, Path(start.config.model)
    if start.gpu_index is not None:
        torch.cuda.set_device(start.gpu_index)
    spec = _read_spec(config, checkpoint.config_file_of(folder))
    gpu = devices.find_gpu(config, [])
    return _build_runner(FetchedModel(config, folder, spec), None, gpu, [], Follower(start, channel))[0].runner


def _fetch(config: EngineConfig, check: Callable[[ModelSpec], None] = lambda spec: None) -> FetchedModel:
    """`check` may refuse the model before its weights are downloaded."""
    source = checkpoint.locate(config.model, config.revision, config.download_dir, config.load_format)
    config_file = checkpoint.fetch_config(*source, config.load_format)
    if config.trust_remote_code:  # config.json may name a class in the files beside it
        checkpoint.fetch_files(*source, with_weights=False, with_code=True)
    check(spec := _read_spec(config, config_file))
    is_dummy, pickled = config.load_format == "dummy", config.load_format == "pt"
    return FetchedModel(config, checkpoint.fetch_files(*source, with_weights=not is_dummy, pickled=pickled), spec)


def _read_spec(config: EngineConfig, config_file: Path) -> ModelSpec:
    return spec_from(
        config_file,
        trust_remote_code=config.trust_remote_code,
        runner=config.runner,
        convert=config.convert,
        pooler_config=config.pooler_config,
    )


def _check_pooling(config: EngineConfig, spec: ModelSpec) -> None:
    flags = {
        "--tensor-parallel-size above 1": config.tensor_parallel_size > 1,
        "--enable-lora": config.enable_lora,
        "speculative decoding": config.speculation,
    }
    if spec.pooling and (flag := next(filter(flags.get, flags), None)):
        raise StartupError(f"A model that embeds or scores can't be served with {flag}.")


def _fetch_draft(model: FetchedModel) -> FetchedModel | None:
    if not (config := model.config.for_draft_model()):
        return None
    with about_the_draft():
        draft = _fetch(config)
        check_same_vocabulary(model.folder, model.spec.vocab_size, draft.folder, draft.spec.vocab_size)
    return draft


def _build_runner(
    model: FetchedModel, draft: FetchedModel | None, gpu: Gpu | None, log: Log, coordinator: Coordinator | None = None
) -> tuple[BuiltRunner, VisionBuilder]:
    config, folder, spec = model
    weights = _open_weights(model, gpu, log)
    log.append((logging.INFO, f"Back end: {weights.backend.description}; {_summary_of(weights)}"))
    if not spec.family.native:
        log.append((logging.INFO, f"The {spec.config.model_type} layers run as transformers' code"))
    vision = VisionBuilder(config, folder, spec, weights, log)
    if not spec.caches:
        return build_encoder_runner(config, spec, weights, gpu, log), vision
    builder = RunnerBuilder(config, spec, weights, vision, log, coordinator)
    if draft:
        with about_the_draft():
            builder.add_draft(draft.spec, draft_weights := _open_weights(draft, gpu, log, beside=weights))
        log.append((logging.INFO, f"Draft model: {draft.config.model}; {_summary_of(draft_weights)}"))
    elif config.speculation and config.speculation.method == "mtp":
        builder.add_mtp_head()
    built = builder.on_gpu(gpu) if gpu else builder.on_cpu()
    host.release_freed_memory()
    return built, vision


def _open_weights(model: FetchedModel, gpu: Gpu | None, log: Log, beside: WeightLoader | None = None) -> WeightLoader:
    """A draft model shares the back end of the model that it runs `beside`, and on a GPU therefore its type."""
    config, folder, spec = model
    is_dummy, pickled = config.load_format == "dummy", config.load_format == "pt"
    source = RandomTensors(spec.dtype, spec.matrix_weights) if is_dummy else open_tensors(folder, pickled=pickled)
    rounding = devices.choose_rounding(config, folder, source.format)
    if beside and gpu:
        dtype = beside.dtype
    else:
        # A GPU takes no float32, and of its two types, float16 keeps an encoder's results nearer to the originals.
        stored = torch.float16 if gpu and spec.family.is_encoder and source.dtype == torch.float32 else source.dtype
        dtype = devices.choose_dtype(config, stored, gpu, overflows_float16=spec.family.overflows_float16)
    backend = beside.backend if beside else devices.open_backend(config, gpu, dtype, log)
    weights = WeightLoader(source, dtype, backend, rounding, dequantizes=config.dtype == "float32")
    weights.threads = devices.threads_of_a_rank(config, host.usable_cores())
    return weights


def _summary_of(weights: WeightLoader) -> str:
    kind = "RANDOM weights" if isinstance(weights.source, RandomTensors) else "weights"
    return f"{weights.source.count / 1e6:,.0f}M {kind} in {weights.name}"
