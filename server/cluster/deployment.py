"""Puts replicas on a Ray, and takes them off again."""

import contextlib
import importlib.util
import logging
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from headway.cluster.confinement import LOOPBACK, QUIET, confined_environment
from headway.engine import host
from headway.engine.config import EngineConfig
from headway.engine.keeper import Host
from headway.errors import StartupError, starting

logger = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 256 << 20  # our messages are small, and by default it is a third of the memory
HEALTH_CHECKS = {"health_check_period_s": 2, "health_check_timeout_s": 10, "graceful_shutdown_timeout_s": 2}


@contextlib.contextmanager
def replicas_on_ray(config: EngineConfig, count: int, address: str | None) -> Iterator[tuple[EngineConfig, list[Host]]]:
    """Without an address, on a Ray of our own. Yields each replica's settings, and the replicas."""
    if not importlib.util.find_spec("ray"):
        raise StartupError("--replicas needs Ray. Install Headway with its extra: pip install '.[ray]'.")
    os.environ.update(QUIET)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)  # it resets its level
    real_home = None if address else os.path.expanduser("~")
    if os.path.isdir(folder := os.path.expanduser(config.model)):
        config = replace(config, model=os.path.abspath(folder), served_model_name=config.model_name)
    with contextlib.ExitStack() as stack:
        where = (
            {"address": address} if address else _local_ray(config, count, stack.enter_context(confined_environment()))
        )
        with starting(f"connect to Ray at {address!r}" if address else "start Ray"):
            import ray

            stack.callback(ray.shutdown)
            ray.init(**where, configure_logging=False, log_to_driver=False)
        config, needs = _share_out(config, count, ray.nodes())
        with starting("deploy the replicas"):
            hosts = _deploy(count, needs, real_home, stack)
        yield config, hosts


def _local_ray(config: EngineConfig, count: int, folder: str) -> dict[str, Any]:
    return {
        "address": "local",  # not one that RAY_ADDRESS names, or that happens to be running
        "_node_ip_address": LOOPBACK,
        "_temp_dir": folder,
        "include_dashboard": False,
        "num_cpus": max(host.usable_cores(), count * (config.num_threads or 1)),
        "object_store_memory": OBJECT_STORE_BYTES,
    }


def _share_out(config: EngineConfig, count: int, nodes: list[dict[str, Any]]) -> tuple[EngineConfig, dict[str, int]]:
    """What each replica asks Ray for. An engine left to itself would take every core of its machine."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    gpus = sum(each.get("GPU", 0) for each in resources)
    if config.device == "cuda" or (gpus and config.device == "auto" and config.kernels == "auto"):
        return config, {"num_cpus": 1, "num_gpus": config.tensor_parallel_size}
    cores = [int(each["CPU"]) for each in resources if each.get("CPU")] or [1]
    fitting = (threads for threads in range(max(cores), 0, -1) if sum(each // threads for each in cores) >= count)
    threads = config.num_threads or next(fitting, 1)
    return replace(config, device="cpu", num_threads=threads), {"num_cpus": threads, "num_gpus": 0}


def _deploy(count: int, needs: dict[str, int], real_home: str | None, stack: contextlib.ExitStack) -> list[Host]:
    """Each replica is an application of its own, so that we can address it, and Serve has no routing to do."""
    import ray
    from ray import serve

    from headway.cluster.relay import Relay
    from headway.cluster.remote import RemoteEngine

    if (free := ray.available_resources().get("GPU", 0)) < count * needs["num_gpus"]:
        shortage = f"{count} replicas need {count * needs['num_gpus']} GPUs, but Ray has {free:g} free."
        if real_home:
            raise StartupError(f"{shortage} See --replicas and --device.")
        logger.warning("%s Waiting for more.", shortage)
    serve.start(proxy_location="Disabled")
    logging_config = {"enable_access_log": False, "log_level": "WARNING"}
    relay = serve.deployment(
        Relay, ray_actor_options=needs, max_ongoing_requests=100, logging_config=logging_config, **HEALTH_CHECKS
    )
    server_id = uuid.uuid4().hex[:8]
    names = [f"headway-{server_id}-{number}" for number in range(count)]
    for name in () if real_home else names:
        stack.callback(serve.delete, name, _blocking=False)
    logger.info("Asking Ray for %d replicas, each of %d cores and %d GPUs", count, needs["num_cpus"], needs["num_gpus"])
    targets = [serve.RunTarget(relay.bind(real_home), name, route_prefix=None) for name in names]
    handles = serve.run_many(targets, wait_for_applications_running=False)
    return [partial(RemoteEngine, handle) for handle in handles]
