"""The checks of --check-config: what is wrong with an engine's settings, without reading weights or downloading."""

import contextlib
from pathlib import Path

from headway.engine.async_engine import span_sender_for
from headway.engine.config import EngineConfig
from headway.engine.images.processor import ImageProcessor, NoProcessorError
from headway.engine.pooler_config import read_pooler_config
from headway.engine.processing.loras import check_lora_modules
from headway.engine.processing.tokenizer import check_chat_template, read_chat_template, tokenizer_for
from headway.engine.weights import checkpoint, hub
from headway.engine.weights.file_names import find_shards


def check_settings(config: EngineConfig) -> Path | None:
    """Raises `StartupError` as a start would. Returns the model's folder or file, unless it is on the hub."""
    if chat_template := read_chat_template(config.chat_template):
        check_chat_template(chat_template)
    if config.otlp_traces_endpoint is not None:
        span_sender_for(config.otlp_traces_endpoint).close()
    hub.check_download_dir(config.download_dir)
    check_lora_modules(config)
    read_pooler_config(config.pooler_config or {})
    if path := checkpoint.find_local(config.model, config.revision, config.load_format):
        _check_model(path, config)
    if draft := config.for_draft_model():
        _check_draft(draft, path)
    return path


def _check_draft(config: EngineConfig, model: Path | None) -> None:
    from headway.engine.core.startup.draft_builder import about_the_draft  # imported late: torch takes seconds
    from headway.engine.core.startup.draft_vocabulary import check_same_vocabulary
    from headway.engine.models.config_files import spec_from

    def vocab_size_of(path: Path) -> int:
        return spec_from(checkpoint.config_file_of(path), trust_remote_code=config.trust_remote_code).vocab_size

    with about_the_draft():
        if path := checkpoint.find_local(config.model, config.revision, config.load_format):
            size = vocab_size_of(path)
            _check_weights(path, config)
            if model:
                check_same_vocabulary(model, vocab_size_of(model), path, size)


def _check_model(path: Path, config: EngineConfig) -> None:
    from headway.engine.core.startup.capacity import choose_sizes  # imported late: torch takes seconds
    from headway.engine.models.config_files import spec_from
    from headway.engine.models.loader import check_divisible, check_has_predictor

    task = {"runner": config.runner, "convert": config.convert}
    file, trusts = checkpoint.config_file_of(path), config.trust_remote_code
    spec = spec_from(file, trust_remote_code=trusts, pooler_config=config.pooler_config, **task)
    if config.max_images and config.mm_processor_kwargs:
        with contextlib.suppress(NoProcessorError):  # then it is served as text only
            ImageProcessor(path, config.mm_processor_kwargs)
    check_divisible(spec, config.tensor_parallel_size)
    if config.speculation and config.speculation.method == "mtp":
        check_has_predictor(spec)
    choose_sizes(config, spec, log=[], on_gpu=False)
    checkpoint.read_eos_token_ids(path, spec.eos_token_id)
    _check_weights(path, config)
    if not config.other_tokenizer or Path(config.other_tokenizer).expanduser().exists():
        tokenizer_for(config, str(path), None)


def _check_weights(path: Path, config: EngineConfig) -> None:
    from headway.engine.core.startup.devices import choose_rounding  # imported late: torch takes seconds
    from headway.engine.weights.sources import open_tensors

    if config.load_format != "dummy":
        if path.is_dir():
            find_shards(path, pickled=config.load_format == "pt")
        if not path.is_dir() or (config.quantization and config.load_format != "pt"):
            choose_rounding(config, path, open_tensors(path).format)  # it reads little but the headers
