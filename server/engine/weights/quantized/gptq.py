"""Reads GPTQ, as AutoGPTQ, Optimum and GPTQModel write it. Its tensors have a row for each input or group."""

import re

from headway.engine.weights.quantized.reader import Reader, Settings, checked_block, names_of, require
from headway.engine.weights.quantized.schemes import Scheme
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.quantized.unpacking import unpack, words_for
from headway_kernels.quantized import Quantized

ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


class GptqReader(Reader):
    name = "GPTQ"
    flags = ("gptq", "gptq_marlin")
    signs = ("qweight", "qzeros")

    def __init__(self, settings: Settings) -> None:
        version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        require(self.name, "checkpoint_format", version, "gptq", "gptq_v2")
        self._is_v1 = version == "gptq"
        self._schemes = LayerSchemes(self.name, settings, bits=(4, 8))

    def scheme_of(self, layer: str) -> Scheme:
        return self._schemes.of(layer)

    def read(self, stored: StoredMatrix, outputs: int, inputs: int) -> Quantized:
        scheme, bits = stored.scheme, stored.scheme.bits
        _, groups = scheme.grid(outputs, inputs)
        codes = unpack(stored.take("qweight", ["I32"], (words_for(inputs, bits), outputs)).T, bits, inputs)
        scales = stored.take_scales("scales", groups, outputs)
        zeros = stored.take("qzeros", ["I32"], (groups, words_for(outputs, bits)))
        if self._is_v1:  # it stores them less one. By whole words, since a zero point of 0 borrows from the next
            zeros += ONE_IN_EACH_CODE[bits]
        return stored.in_groups(scheme.integers(codes, scales.T, unpack(zeros, bits, outputs).T), "g_idx")


class LayerSchemes:
    """The settings that GPTQ and AWQ share, with GPTQModel's `dynamic` ones for the layers that match a pattern."""

    def __init__(self, method: str, settings: Settings, *, bits: tuple[int, ...]) -> None:
        # These add something to a layer's product, or lay its codes out in another way.
        for name in ("rotation", "adapter", "is_marlin_format"):
            require(method, name, settings.get(name) or None, None)

        def scheme(own: Settings) -> Scheme:
            require(method, "bits", own.get("bits"), *bits)
            require(method, "pack_dtype", own.get("pack_dtype"), None, "int32")
            block = checked_block(1, own.get("group_size", -1))
            return Scheme(
                "int4" if own["bits"] == 4 else "int8",
                block,
                symmetric=own.get("sym", True),
                reordered=bool(own.get("desc_act")) and block[1] > 0,
            )

        self._default = scheme(settings)
        self._by_pattern = [
            (re.compile(pattern.removeprefix("+:")), scheme({**settings, **changes}))
            for pattern, changes in (settings.get("dynamic") or {}).items()
            if not pattern.startswith("-:")  # such layers aren't quantised
        ]

    def of(self, layer: str) -> Scheme:
        names = names_of(layer)
        return next((scheme for pattern, scheme in self._by_pattern if any(map(pattern.match, names))), self._default)
