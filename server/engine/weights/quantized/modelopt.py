"""Reads what NVIDIA's Model Optimizer exports: FP8, NVFP4 and MXFP4, alone or mixed."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from headway.engine.weights.quantized.reader import Reader, Settings, checked_block, names_of, require
from headway.engine.weights.quantized.schemes import BY_CHANNEL, MXFP4, NVFP4, Scheme
from headway.engine.weights.quantized.stacks import StackLayout
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.shards import Header
from headway_kernels.quantized import Quantized

SCHEMES = {
    "FP8": Scheme("FP8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("FP8", BY_CHANNEL),
    "FP8_PB_WO": Scheme("FP8", (128, 128)),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}


class ModelOptReader(Reader):
    name = "ModelOpt"
    flags = ("modelopt",)
    signs = ("weight_scale", "weight_scale_2")

    def __init__(self, settings: Settings) -> None:
        settings = {**settings, **(settings.get("quantization") or {})}
        is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
        self._default = None if is_mixed else self._scheme(settings)
        self._by_layer = {layer: self._scheme(own) for layer, own in (settings.get("quantized_layers") or {}).items()}

    def scheme_of(self, layer: str) -> Scheme | None:
        for name in names_of(layer):
            while name:  # a mixture's experts may be listed as one
                if name in self._by_layer:
                    return self._by_layer[name]
                name = name.rpartition(".")[0]
        return self._default

    def stack_layout(self, parts: Mapping[str, Header]) -> StackLayout:
        """It splits all experts but those that transformers keeps transposed, as gpt-oss's are."""
        return StackLayout.TRANSPOSED

    def read(self, stored: StoredMatrix, outputs: int, inputs: int) -> Quantized:
        if stored.scheme.codes == "FP8":
            return stored.take_fp8("weight_scale", outputs, inputs)
        tensor_scale = stored.take_tensor_scale("weight_scale_2") if stored.scheme.codes == "NVFP4" else None
        return stored.take_fp4("weight", outputs, inputs, tensor_scale)

    def agrees_with(self, schemes: Collection[Scheme]) -> frozenset[str]:
        return super().agrees_with(schemes) | {"modelopt_fp4" for each in schemes if each.codes == "NVFP4"}

    def _scheme(self, settings: Settings) -> Scheme | None:
        if not (algorithm := settings.get("quant_algo")):  # only the KV cache is quantised
            return None
        require(self.name, "quant_algo", algorithm, *SCHEMES)
        scheme, size = SCHEMES[algorithm], settings.get("group_size")
        if algorithm == "FP8_PB_WO" and size:
            return replace(scheme, block=checked_block(size, size))
        if scheme.bits == 4:
            require(self.name, "group_size", size, None, scheme.block[1])
        return scheme
