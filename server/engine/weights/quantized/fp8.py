"""Reads FP8 as transformers, AutoFP8 and DeepSeek write it (`fp8`), and as Meta does (`fbgemm_fp8`)."""

from collections.abc import Mapping

from headway.engine.weights.quantized.reader import Reader, Settings, checked_block, require
from headway.engine.weights.quantized.schemes import ALL, BY_CHANNEL, Scheme
from headway.engine.weights.quantized.stacks import StackLayout
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.shards import Header
from headway_kernels.quantized import Quantized


class Fp8Reader(Reader):
    name = "fp8"
    signs = ("weight_scale", "weight_scale_inv")

    def __init__(self, settings: Settings) -> None:
        require("FP8", "fmt", settings.get("fmt"), None, "e4m3")
        require("FP8", "scale_fmt", settings.get("scale_fmt"), None, "float", "ue8m0")
        require("FP8", "expert_dtype", settings.get("expert_dtype"), None, "fp8")
        # GPTQModel's FP8 has the same names, but its weight_scale_inv really is an inverse.
        require("FP8", "weight_scale_semantics", settings.get("weight_scale_semantics"), None)
        if size := settings.get("weight_block_size"):
            block = checked_block(*size)
        else:
            block = BY_CHANNEL if settings["quant_method"] == "fbgemm_fp8" else (ALL, ALL)
        self._scheme = Scheme("FP8", block, exponents=settings.get("scale_fmt") == "ue8m0")

    def scheme_of(self, layer: str) -> Scheme:
        return self._scheme

    def stack_layout(self, parts: Mapping[str, Header]) -> StackLayout:
        """Experts that were stacked after they were quantised have more scales than one matrix would."""
        codes, scales = (parts[each].shape[1:] if each in parts else () for each in ("weight", "weight_scale_inv"))
        has_more = len(codes) == 2 and scales and scales[0] > self._scheme.grid(*codes)[0]
        return StackLayout.HALVES if has_more else StackLayout.WHOLE

    def read(self, stored: StoredMatrix, outputs: int, inputs: int) -> Quantized:
        # Whichever its name, it multiplies the codes. The usual one comes first.
        names = self.signs if stored.scheme.block[1] == ALL else self.signs[::-1]
        return stored.take_fp8(next((each for each in names if each in stored), names[0]), outputs, inputs)
