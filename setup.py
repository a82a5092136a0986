"""Builds the CPU kernels, once for each instruction set. Everything else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("kernels/cpu/native")

# With contraction on, the compiler could round a loop's tail differently from its body,
# and an answer would depend on the batch that it was computed in.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden", "-pthread"]

INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
elif platform.machine().lower() in ("aarch64", "arm64"):
    INSTRUCTION_SETS["neon"] = []

setup(
    ext_modules=[
        Extension(
            f"headway_kernels.cpu._{name}",
            sources=[str(SOURCES / f"{name}.cpp")],
            depends=sorted(str(header) for header in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler, the torch reference back end serves instead
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
