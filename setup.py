"""Builds the CPU kernels, once for each instruction set. Everything else is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/cpu/native")

# With contraction on, the compiler could round a loop's tail differently from its body,
# and an answer would depend on the batch that it was computed in.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden", "-pthread"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# Each build's file in native/builds/, and its flags. kernels/cpu/builds.py chooses among them.
BUILDS = {"portable": ("portable", []), "emulated": ("portable", ["-DBYTE_DOTS", "-DINT16_DOTS", "-DBFLOAT16_DOTS"])}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS |= {
        "avx2": ("avx2", AVX2),
        "avx_vnni": ("avx2", [*AVX2, "-mavxvnni"]),
        "avx512": ("avx512", AVX512),
        "avx512_vnni": ("avx512", [*AVX512, "-mavx512vnni"]),
        "avx512_bf16": ("avx512", [*AVX512, "-mavx512vnni", "-mavx512bf16"]),
    }
elif platform.machine().lower() in ("aarch64", "arm64"):
    BUILDS |= {
        "neon": ("neon", []),
        "neon_dot": ("neon", ["-march=armv8.2-a+dotprod"]),
        "neon_i8mm": ("neon", ["-march=armv8.2-a+dotprod+i8mm"]),
    }


class BuildInParallel(build_ext):
    """Gives each build a folder of its own, since several compile the same file."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=[
        Extension(
            f"headway_kernels.cpu._{name}",
            sources=[str(SOURCES / "builds" / f"{source}.cpp")],
            depends=sorted(str(header) for header in SOURCES.rglob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("MODULE", f"_{name}")],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # an old compiler lacks some instructions. Without any, the torch reference back end serves
        )
        for name, (source, flags) in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
