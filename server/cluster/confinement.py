"""Keeps a Ray that we start on this machine. By default, it contacts several addresses and listens on all of ours."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_SERVE_LOG_TO_STDERR": "0"}
CONFINED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else it asks a public address for our IP, and listens there
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}


@contextlib.contextmanager
def confined_environment() -> Iterator[None]:
    """Enter it before Ray is imported. Its processes inherit what is set here."""
    assert "ray" not in sys.modules
    real_home = os.environ.get("HOME", str(Path.home()))
    with tempfile.TemporaryDirectory(prefix="headway-home-") as home:
        # Without this file, Ray asks the clouds' metadata servers where it is, even with its usage reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Python finds packages that were installed with --user through the home.
        user_base = os.environ.get("PYTHONUSERBASE", f"{real_home}/.local")
        os.environ.update(CONFINED | {"HOME": home, "PYTHONUSERBASE": user_base})
        try:
            yield
        finally:
            os.environ["HOME"] = real_home


def confine_replica(real_home: str) -> None:
    """Call it in a replica's constructor. After that, Serve opens a gRPC port on all interfaces, and has no setting."""
    from ray.serve._private import replica

    os.environ["HOME"] = real_home  # for the engine's caches
    add_port = replica.add_port_to_grpc_server

    def add_port_on_loopback(server: Any, address: str) -> Any:
        return add_port(server, f"{LOOPBACK}:0")

    replica.add_port_to_grpc_server = add_port_on_loopback
