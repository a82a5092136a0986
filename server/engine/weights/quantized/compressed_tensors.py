"""Reads compressed-tensors, the format of llm-compressor. Each of its config's groups gives some layers a scheme.

Its own library isn't used: that unpacks only to floats, and its later releases refuse activation order.
"""

import re
from collections.abc import Mapping

from torch import Tensor

from headway.engine.weights.quantized.reader import Reader, Settings, checked_block, names_of, require
from headway.engine.weights.quantized.schemes import ALL, BY_CHANNEL, MXFP4, NVFP4, Scheme, as_unsigned
from headway.engine.weights.quantized.stacks import StackLayout
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.quantized.unpacking import unpack, words_for
from headway.engine.weights.shards import PLAIN_DTYPES, Header
from headway_kernels.quantized import Quantized

FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
EMBEDDINGS = ("embed_tokens", "embed_tokens_per_layer", "wte", "wpe")
ZERO_POINT = "weight_zero_point"


class CompressedTensorsReader(Reader):
    name = "compressed-tensors"
    flags = ("compressed-tensors",)
    signs = ("weight_packed", "weight_scale")

    def __init__(self, settings: Settings) -> None:
        # Weights that are merely full of zeros have the format "dense".
        require(
            self.name, "sparsity_config.format", (settings.get("sparsity_config") or {}).get("format"), None, "dense"
        )
        for name in ("transform_config", "moe_sparsity_config"):
            require(self.name, name, settings.get(name) or None, None)
        settings = settings.get("quantization_config") or settings  # its first releases nested it
        self._by_target: dict[str, Scheme] = {}
        for group in (settings.get("config_groups") or {}).values():
            if group.get("weights"):
                require(self.name, "format", group.get("format") or settings.get("format"), *FORMATS)
                self._by_target |= dict.fromkeys(group["targets"], self._scheme(group["weights"]))
        self._patterns = [(re.compile(each[3:]), each) for each in sorted(self._by_target) if each.startswith("re:")]
        self._schemes = set(self._by_target.values())

    def scheme_of(self, layer: str) -> Scheme | None:
        """As in its library, a layer's name counts before a pattern, and that before the layer's class."""
        if len(self._schemes) == 1:
            return next(iter(self._schemes))
        names = names_of(layer)
        matches = [target for pattern, target in self._patterns if any(map(pattern.match, names))]
        targets = *names, *matches, "Embedding" if layer.endswith(EMBEDDINGS) else "Linear"
        return next((self._by_target[each] for each in targets if each in self._by_target), None)

    def stack_layout(self, parts: Mapping[str, Header]) -> StackLayout:
        return StackLayout.HALVES

    def read(self, stored: StoredMatrix, outputs: int, inputs: int) -> Quantized:
        scheme = stored.scheme
        if "weight_shape" in stored:
            shape = tuple(stored.take("weight_shape", ["I64", "I32"], (2,)).tolist())
            if shape != (outputs, inputs):
                raise stored.error("weight_shape", f"says {shape}, but config.json implies {(outputs, inputs)}")
        if scheme.codes.startswith("int"):
            return stored.in_groups(_read_integers(stored, outputs, inputs), "weight_g_idx")
        if ZERO_POINT in stored:  # old releases saved them even so
            zeros = stored.take_grid(ZERO_POINT, ["F8_E4M3", "I8", "U8", *PLAIN_DTYPES], *scheme.grid(outputs, inputs))
            if zeros.float().any():
                raise stored.error(ZERO_POINT, f"isn't zero, as it has to be for {scheme}")
        if scheme.codes == "FP8":
            matrix = stored.take_fp8("weight_scale", outputs, inputs)
        else:
            scale = stored.take_tensor_scale("weight_global_scale", inverted=True) if scheme.codes == "NVFP4" else None
            matrix = stored.take_fp4("weight_packed", outputs, inputs, scale)
        return stored.in_groups(matrix, "weight_g_idx")

    def _scheme(self, weights: Settings) -> Scheme:
        kind, bits, size = (
            str(weights.get("type", "int")).lower(),
            weights.get("num_bits", 8),
            weights.get("group_size"),
        )
        strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == ALL else "group")
        symmetric = weights.get("symmetric", True)
        require(self.name, "type", kind, "int", "float")
        require(self.name, "num_bits", bits, 4, 8)
        if kind == "float":
            require(self.name, "float weights and symmetric", symmetric, True)
        reordered = strategy != "channel" and weights.get("actorder") in (True, "group", "dynamic")
        if (kind, bits) == ("float", 4):
            require(self.name, "FP4 weights and group_size", size, NVFP4.block[1], MXFP4.block[1])
            return NVFP4 if size == NVFP4.block[1] else MXFP4
        require(self.name, "strategy", strategy, "tensor", "channel", "group", "block")
        if strategy == "block":
            shape = weights["block_structure"]
            block = checked_block(*(map(int, shape.split("x")) if isinstance(shape, str) else shape))
        else:
            block = (
                checked_block(1, size) if strategy == "group" else BY_CHANNEL if strategy == "channel" else (ALL, ALL)
            )
        if kind == "float":
            return Scheme(
                "FP8", block, exponents=str(weights.get("scale_dtype")).endswith("uint8"), reordered=reordered
            )
        return Scheme("int4" if bits == 4 else "int8", block, symmetric=symmetric, reordered=reordered)


def _read_integers(stored: StoredMatrix, outputs: int, inputs: int) -> Quantized:
    scheme, bits = stored.scheme, stored.scheme.bits
    rows, columns = scheme.grid(outputs, inputs)
    if "weight" in stored:
        codes = _unsigned(stored, "weight", stored.take("weight", ["I8"], (outputs, inputs)))
    else:
        codes = unpack(stored.take("weight_packed", ["I32"], (outputs, words_for(inputs, bits))), bits, inputs)
    if scheme.symmetric and ZERO_POINT not in stored:
        zeros = None
    elif stored.dtype_of(ZERO_POINT) == "I32":  # packed along the outputs
        zeros = unpack(stored.take(ZERO_POINT, ["I32"], (words_for(rows, bits), columns)).T, bits, rows).T
    else:
        zeros = _unsigned(stored, ZERO_POINT, stored.take_grid(ZERO_POINT, ["I8"], rows, columns))
    return scheme.integers(codes, stored.take_scales("weight_scale", rows, columns), zeros)


def _unsigned(stored: StoredMatrix, part: str, signed: Tensor) -> Tensor:
    """Codes that have a byte each, in the form that packed ones have."""
    codes = as_unsigned(signed, stored.scheme.bits)
    if stored.scheme.bits == 4 and codes.max() > 0x0F:
        raise stored.error(part, "holds a number that doesn't fit into 4 bits")
    return codes
