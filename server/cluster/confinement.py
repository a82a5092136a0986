"""Keeps a Ray that we start on this machine. By default, it contacts several addresses and listens on all of ours."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
MAX_TEMP_PATH_BYTES = 16  # Ray's sockets lie deep, and a socket's whole path must fit in about 100 bytes
CONFINED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else it asks a public address for our IP, and listens there
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",  # the controller shares its cores with the engines
    "RAY_worker_niceness": "0",  # at its default of 15, any busy process starves the replicas
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}


@contextlib.contextmanager
def confined_to(home: str) -> Iterator[None]:
    """Import and start Ray within this. Its processes inherit what is set here."""
    assert "ray" not in sys.modules
    real_home = os.path.expanduser("~")
    # Without this file, Ray asks the clouds' metadata servers where it is, even with its usage reports off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # These would follow the home: the hub's cache and token, and packages that were installed with --user.
    os.environ.setdefault("XDG_CACHE_HOME", f"{real_home}/.cache")
    os.environ.setdefault("PYTHONUSERBASE", f"{real_home}/.local")
    os.environ.update(CONFINED | {"HOME": home})
    try:
        yield
    finally:
        os.environ["HOME"] = real_home


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """A temporary folder for all of Ray's files, which `janitor.py` removes."""
    parent = None if len(tempfile.gettempdirb()) <= MAX_TEMP_PATH_BYTES else "/tmp"
    folder = tempfile.mkdtemp(prefix="headway-", dir=parent)
    command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), str(os.getpid()), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield folder


def confine_replica(real_home: str) -> None:
    """Keeps a replica's gRPC port on loopback, for which Serve has no setting. Call it in the replica's constructor."""
    from ray.serve._private import replica

    os.environ["HOME"] = real_home  # for the engine's caches
    add_port = replica.add_port_to_grpc_server

    def add_port_on_loopback(server: Any, address: str) -> Any:
        return add_port(server, f"{LOOPBACK}:0")

    replica.add_port_to_grpc_server = add_port_on_loopback
