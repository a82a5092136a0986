"""Starts the engine processes, loads the tokenizer meanwhile, and connects them to a new `RequestManager`."""

import asyncio
import importlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from headway.engine.config import EngineConfig
from headway.engine.frontend.replicas import ReplicaPool
from headway.engine.frontend.request_manager import RequestManager
from headway.engine.frontend.request_state import Observer
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.messages import EngineInfo
from headway.engine.process.supervisor import EngineSupervisor, commit_of, run_all
from headway.engine.processing.input_processor import InputProcessor
from headway.engine.processing.tokenizer import load_tokenizer, read_chat_template
from headway.engine.weights import checkpoint
from headway.errors import StartupError, starting

logger = logging.getLogger(__name__)


async def start_engines(
    config: EngineConfig, supervisors: Sequence[EngineSupervisor], *observers: Observer
) -> RequestManager:
    chat_template, began_s = read_chat_template(config.chat_template), time.monotonic()
    try:
        await run_all(each.launch() for each in supervisors)
        # This import takes seconds, which pass while the other processes read the weights.
        with starting("import transformers"):
            await asyncio.to_thread(importlib.import_module, "transformers.models.auto.tokenization_auto")
        infos = await run_all(each.wait_until_loaded() for each in supervisors)
        info = await asyncio.to_thread(_with_local_files, config, min(infos, key=lambda each: each.max_model_len))
        options = {"optional": config.load_format == "dummy", "trust_remote_code": config.trust_remote_code}
        tokenizer = await asyncio.to_thread(load_tokenizer, info.folder, chat_template, **options)
        inputs = InputProcessor(config, info, tokenizer)
        manager = RequestManager(config, info, ReplicaPool(infos, time.monotonic() - began_s), inputs, *observers)
        await run_all(each.connect(manager, own) for each, own in zip(supervisors, infos, strict=True))
    except EngineCrash as crash:
        raise StartupError(str(crash)) from None
    for level, line in info.log:
        logger.log(level, line)
    return manager


def _with_local_files(config: EngineConfig, info: EngineInfo) -> EngineInfo:
    """Fetches the tokenizer's files, if the engine is on another machine and so hasn't left them here."""
    if Path(info.folder).is_dir():
        return info
    if not (commit := commit_of(config, info)):
        raise StartupError(f"The folder {info.folder!r} has to be on this machine too, for its tokenizer.")
    with starting(f"fetch the tokenizer of {config.model!r}"):
        source = config.model, commit, config.download_dir
        folder = checkpoint.fetch_files(*source, with_weights=False, with_code=config.trust_remote_code)
    return replace(info, folder=str(folder))
