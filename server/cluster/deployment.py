"""Starts or joins a Ray cluster, deploys the replicas on it, and removes them at the end."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from headway import host
from headway.cluster.confinement import LOOPBACK, confined_to, private_folder
from headway.engine.config import EngineConfig
from headway.engine.process.engine_process import EngineLauncher
from headway.engine.weights.checkpoint import split_tag
from headway.errors import StartupError, starting

OBJECT_STORE_BYTES = 256 << 20  # our messages are small, and by default it is a third of the memory
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),  # a step's report may hold a million logprobs
    "grpc_proxy": "",  # else replicas would be called through http_proxy
}


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise StartupError("--replicas needs Ray. Install Headway with its extra: pip install '.[ray]'.")


@contextlib.contextmanager
def replicas_on_ray(
    config: EngineConfig, count: int, address: str | None
) -> Iterator[tuple[EngineConfig, list[EngineLauncher]]]:
    """Deploy replicas at an address, or else on a Ray of our own. Yields their settings and their launchers."""
    require_ray()
    os.environ.update(SETTINGS)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)  # it resets its level
    config = _with_absolute_paths(config)
    with contextlib.ExitStack() as cleanup:
        try:
            deployed = _deploy(config, count, address, cleanup)
        except SystemExit:  # Ray's answer to SIGTERM, with the signal's number as the status
            raise SystemExit(0) from None
        yield deployed


def _with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """A replica has another working directory."""

    def absolute(path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def is_local(model: str) -> bool:
        return os.path.exists(os.path.expanduser(split_tag(model)[0]))

    if is_local(config.model):
        config = replace(config, model=absolute(config.model), served_model_name=config.served_names)
    if (draft := config.for_draft_model()) and is_local(draft.model):
        config = replace(
            config, speculative_config={**(config.speculative_config or {}), "model": absolute(draft.model)}
        )
    return replace(config, download_dir=absolute(config.download_dir)) if config.download_dir else config


def _deploy(
    config: EngineConfig, count: int, address: str | None, cleanup: contextlib.ExitStack
) -> tuple[EngineConfig, list[EngineLauncher]]:
    real_home = os.path.expanduser("~")
    folder = None if address else cleanup.enter_context(private_folder())
    with confined_to(folder) if folder else contextlib.nullcontext():
        with starting(f"connect to Ray at {address!r}" if address else "start Ray"):
            import ray

            from headway.cluster.applications import Applications

            cleanup.callback(ray.shutdown)
            where = _local_ray(config, count, folder) if folder else {"address": address}
            ray.init(**where, configure_logging=False, log_to_driver=False)
        with starting("deploy the replicas"):
            applications = Applications(config, count, real_home if folder else None)
            if address:
                cleanup.callback(applications.delete)
            return applications.config, applications.deploy()


def _local_ray(config: EngineConfig, count: int, folder: str) -> dict[str, Any]:
    return {
        "address": "local",  # not one that RAY_ADDRESS names, or that happens to be running
        "_node_ip_address": LOOPBACK,
        "_temp_dir": folder,
        "include_dashboard": False,
        "num_cpus": max(host.usable_cores(), count * (config.num_threads or 1)),
        "object_store_memory": OBJECT_STORE_BYTES,
    }
