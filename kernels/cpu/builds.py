"""The builds of the CPU kernels, and which of them this processor runs. setup.py has their compiler flags."""

import importlib
import importlib.util
from enum import IntFlag
from types import ModuleType
from typing import NamedTuple

import torch


class Feature(IntFlag):
    """Instructions that a processor may have. native/base/processor.h finds them."""

    NONE = 0
    AVX2 = 1
    AVX_VNNI = 2
    AVX512 = 4
    AVX512_VNNI = 8
    AVX512_BF16 = 16
    NEON = 32
    DOT = 64
    I8MM = 128


class Build(NamedTuple):
    needs: Feature
    byte_dots: bool = False  # so int8 weights get activations of 8 bits, and not 16
    bfloat16_dots: bool = False  # so bfloat16 weights and attention get bfloat16 activations, and the cache is bfloat16
    is_default: bool = True  # a new one, only once it has passed its tests on a real processor: see docs/hardware.md

    @property
    def int16_dots(self) -> bool:
        """Whether encoders get 16-bit integers. x86 multiplies those quicker than floats, and `emulated` follows it."""
        return bool(self.needs & (Feature.AVX2 | Feature.AVX512)) or self.bfloat16_dots


# The fastest come first.
BUILDS = {
    "avx512-bf16": Build(Feature.AVX512 | Feature.AVX512_VNNI | Feature.AVX512_BF16, True, True, is_default=False),
    "avx512-vnni": Build(Feature.AVX512 | Feature.AVX512_VNNI, byte_dots=True, is_default=False),
    "avx512": Build(Feature.AVX512),
    "avx-vnni": Build(Feature.AVX2 | Feature.AVX_VNNI, byte_dots=True, is_default=False),
    "avx2": Build(Feature.AVX2),
    "neon-i8mm": Build(Feature.NEON | Feature.DOT | Feature.I8MM, byte_dots=True, is_default=False),
    "neon-dot": Build(Feature.NEON | Feature.DOT, byte_dots=True, is_default=False),
    "neon": Build(Feature.NEON),
    "portable": Build(Feature.NONE),
    "emulated": Build(Feature.NONE, byte_dots=True, bfloat16_dots=True, is_default=False),
}


def usable_builds() -> list[str]:
    """Those that were compiled and that this processor runs, fastest first."""
    try:
        features = Feature(load_build("portable").features())
    except ImportError:
        return []
    return [
        name for name, build in BUILDS.items() if build.needs in features and importlib.util.find_spec(_module(name))
    ]


def default_build(dtype: torch.dtype) -> str | None:
    """The fastest for a model of this type. Activations are never rounded to bfloat16 for a model of another."""
    fitting = (name for name in usable_builds() if dtype == torch.bfloat16 or not BUILDS[name].bfloat16_dots)
    return next((name for name in fitting if BUILDS[name].is_default), None)


def load_build(name: str) -> ModuleType:
    return importlib.import_module(_module(name))


def _module(name: str) -> str:
    return f"{__package__}._{name.replace('-', '_')}"
