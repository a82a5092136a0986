"""Fails the image's build where pip succeeded, but the server would be slower, or unable to open its store.

Usage: check_install.py cuda|cpu
"""

import importlib.util
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from headway_kernels.cpu.builds import usable_builds

# All of them, since the image may run on another processor than the one that builds it.
INSTRUCTION_SETS = {
    "x86_64": ["avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16"],
    "aarch64": ["neon", "neon_dot", "neon_i8mm"],
}
# The server imports them only when it opens the store, and each needs a C library.
DATABASE_DRIVERS = ["sqlite3", "psycopg"]


def faults(device: str) -> Iterator[str]:
    missing = [] if usable_builds() else ["portable"]
    for name in INSTRUCTION_SETS.get(platform.machine(), []):
        if not importlib.util.find_spec(f"headway_kernels.cpu._{name}"):
            missing.append(name)
    if missing:
        yield f"These CPU kernels did not compile: {', '.join(missing)}. The compiler's errors are in pip's output."
    if (torch.version.cuda is not None) != (device == "cuda"):
        yield f"torch {torch.__version__} is the wrong build for DEVICE={device}. See TORCH_INDEX_URL."
    if device == "cuda":
        if not importlib.util.find_spec("triton"):
            yield "Triton is not installed."
        if not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()):
            yield "Triton needs gcc and Python's headers."
    for driver in DATABASE_DRIVERS:
        try:
            importlib.import_module(driver)
        except ImportError as error:
            yield f"The database driver {driver} doesn't load: {error}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(sys.argv[1])) or None)
