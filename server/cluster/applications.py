"""Creates the replicas in Ray Serve. Each is an application of its own, so that we can address it."""

import logging
import threading
import uuid
from dataclasses import replace
from functools import partial

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from headway.cluster.relay import Relay, RemoteEngine
from headway.engine.config import EngineConfig
from headway.engine.process.engine_process import EngineLauncher
from headway.errors import StartupError

logger = logging.getLogger(__name__)

OPTIONS = {
    "max_ongoing_requests": 100,  # we have a few calls open, and Serve must never queue one
    "health_check_period_s": 2,
    "health_check_timeout_s": 10,
    "graceful_shutdown_timeout_s": 2,
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}


class Applications:
    def __init__(self, config: EngineConfig, count: int, real_home: str | None) -> None:
        """`real_home` is given on a Ray of our own."""
        self.config, cores, gpus = _share_out(config, count)
        logger.info("Asking Ray for %d replicas, each with %d CPU and %d GPU", count, cores, gpus)
        _check_resources({"CPU": count * cores, "GPU": count * gpus}, can_grow=not real_home)
        relay = serve.deployment(Relay, ray_actor_options={"num_cpus": cores, "num_gpus": gpus}, **OPTIONS)
        self._application = relay.bind(real_home)
        server_id = uuid.uuid4().hex[:8]
        self._names = [f"headway-{server_id}-{number}" for number in range(count)]
        self._handles: dict[str, DeploymentHandle] = {}
        self._lock = threading.Lock()

    def deploy(self) -> list[EngineLauncher]:
        serve.start(proxy_location="Disabled")
        self._run(self._names)
        return [partial(RemoteEngine, partial(self._handle, name)) for name in self._names]

    def delete(self) -> None:
        for name in self._handles:
            serve.delete(name, _blocking=False)

    def _handle(self, name: str) -> DeploymentHandle:
        with self._lock:
            if name not in serve.status().applications:  # it was cut off for so long that it took us for dead
                self._run([name])
            return self._handles[name]

    def _run(self, names: list[str]) -> None:
        targets = [serve.RunTarget(self._application, name, route_prefix=None) for name in names]
        self._handles.update(zip(names, serve.run_many(targets, wait_for_applications_running=False), strict=True))


def _share_out(config: EngineConfig, count: int) -> tuple[EngineConfig, int, int]:
    """Each replica's settings, cores and GPUs. An engine left to itself would take every core of its machine."""
    has_gpus = ray.cluster_resources().get("GPU")
    if config.device == "cuda" or (has_gpus and config.device == "auto" and config.kernels == "auto"):
        return config, 1, config.tensor_parallel_size
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    most = int(ray.available_resources().get("CPU", 0)) // count
    fitting = (threads for threads in range(most, 0, -1) if sum(cores // threads for cores in nodes) >= count)
    threads = config.num_threads or next(fitting, 1)
    return replace(config, device="cpu", num_threads=threads), threads, 0


def _check_resources(needs: dict[str, int], *, can_grow: bool) -> None:
    for resource, wanted in needs.items():
        if (free := (ray.available_resources() if can_grow else ray.cluster_resources()).get(resource, 0)) < wanted:
            shortage = f"The replicas need {wanted} {resource}, but Ray has {free:g} free."
            if not can_grow:
                raise StartupError(f"{shortage} See --replicas and --device.")
            logger.warning("%s The server won't be ready until it has more.", shortage)
