"""Reads AWQ's GEMM version, as AutoAWQ and GPTQModel write it. A word holds one input's codes for eight outputs."""

import torch
from torch import Tensor

from headway.engine.weights.quantized.gptq import LayerSchemes
from headway.engine.weights.quantized.reader import Reader, Settings, require
from headway.engine.weights.quantized.schemes import Scheme
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.quantized.unpacking import words_for
from headway_kernels.quantized import Quantized

OUTPUT_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # of a word's codes, from its lowest bits
OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class AwqReader(Reader):
    name = "AWQ"
    flags = ("awq", "awq_marlin")
    signs = ("qweight", "qzeros")

    def __init__(self, settings: Settings) -> None:
        for name in ("version", "format", "checkpoint_format"):
            require(self.name, name, str(settings.get(name) or "gemm").lower(), "gemm")
        if settings.get("backend") == "llm-awq":  # it packs in another way, whatever the version says
            require(self.name, "backend", "llm-awq")
        renamed = {OLD_NAMES.get(name, name): value for name, value in settings.items()}
        usual = {"bits": 4, "group_size": 128, "sym": not settings.get("zero_point", True)}
        self._schemes = LayerSchemes(self.name, usual | renamed, bits=(4,))

    def scheme_of(self, layer: str) -> Scheme:
        return self._schemes.of(layer)

    def read(self, stored: StoredMatrix, outputs: int, inputs: int) -> Quantized:
        (_, groups), words = stored.scheme.grid(outputs, inputs), words_for(outputs, 4)
        codes = _by_output(stored.take("qweight", ["I32"], (inputs, words)))[:outputs]
        zeros = _by_output(stored.take("qzeros", ["I32"], (groups, words)))[:outputs]
        return stored.scheme.integers(codes, stored.take_scales("scales", groups, outputs).T, zeros)


def _by_output(packed: Tensor) -> Tensor:
    """The codes as uint8, with a row for each output."""
    words = packed.T.contiguous()
    codes = torch.empty(len(words), len(OUTPUT_ORDER), words.shape[1], dtype=torch.uint8)
    for place, output in enumerate(OUTPUT_ORDER):
        codes[:, output] = words >> 4 * place  # keeps the lowest byte
    return codes.bitwise_and_(0x0F).flatten(0, 1)
