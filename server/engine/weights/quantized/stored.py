"""Checked access to the tensors of one quantised layer."""

from collections.abc import Collection

import torch
from torch import Tensor

from headway.engine.weights.quantized.schemes import Scheme
from headway.engine.weights.quantized.stacks import Parts
from headway.engine.weights.quantized.unpacking import unpack
from headway.engine.weights.shards import DTYPES, PLAIN_DTYPES
from headway.errors import StartupError
from headway_kernels.quantized import Quantized


class StoredMatrix:
    """The tensors that stand for one layer's `weight`. Each part is checked as it is taken, and none may be left."""

    def __init__(self, layer: str, parts: Parts, scheme: Scheme) -> None:
        self.layer = layer
        self.scheme = scheme
        self._parts = parts
        self._names = {part: each.name for part, each in parts.items()}  # in the file, which for a stack are others

    def __contains__(self, part: str) -> bool:
        return part in self._parts

    @property
    def count(self) -> int:
        """The number of its weights, if its largest part holds the codes."""
        largest = max((each.header for each in self._parts.values()), key=lambda header: header.elements)
        return largest.elements * DTYPES.get(largest.dtype, torch.uint8).itemsize * 8 // self.scheme.bits

    def dtype_of(self, part: str) -> str:
        if part not in self:
            raise StartupError(f"The checkpoint lacks the tensor {self.layer}.{part}, which {self.scheme} needs.")
        return self._parts[part].header.dtype

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """A tensor of one of these types and shapes, in the first shape."""
        if (dtype := self.dtype_of(part)) not in dtypes:
            raise self.error(part, f"is of type {dtype}, but {self.scheme} needs {' or '.join(dtypes)}")
        if (shape := self._parts[part].header.shape) not in shapes:
            each = " for each expert" if self._parts[part].pieces > 1 else ""
            raise self.error(part, f"has shape {shape}{each}, but config.json implies {shapes[0]} for {self.scheme}")
        return self._parts.pop(part).copy().view(shapes[0])

    def take_grid(self, part: str, dtypes: Collection[str], rows: int, columns: int) -> Tensor:
        """A number for each block. Tools leave out dimensions of 1, and ModelOpt adds them."""
        shorter = [(rows,)] * (columns == 1) + [()] * (rows == columns == 1)
        return self.take(part, dtypes, (rows, columns), (rows, 1, columns, 1), *shorter)

    def take_scales(self, part: str, rows: int, columns: int) -> Tensor:
        """Finite scales, in a type of 16 or 32 bits that holds them exactly."""
        if self.scheme.codes == "NVFP4":
            scales = self.take_grid(part, ["F8_E4M3"], rows, columns).half()
        elif self.scheme.codes == "MXFP4" or (self.scheme.exponents and self.dtype_of(part) not in PLAIN_DTYPES):
            scales = self.take_grid(part, ["U8", "F8_E8M0"], rows, columns).view(torch.float8_e8m0fnu).bfloat16()
        else:
            scales = self.take_grid(part, PLAIN_DTYPES, rows, columns)
        if not scales.isfinite().all():
            raise self.error(part, "holds a scale that is infinite or NaN")
        return scales

    def take_tensor_scale(self, part: str, *, inverted: bool = False) -> float:
        """NVFP4's scale of its scales."""
        stored = self.take_grid(part, PLAIN_DTYPES, 1, 1).float()
        if not (stored.isfinite() and (scale := 1 / stored if inverted else stored).isfinite()):
            raise self.error(part, f"is {float(stored)}, which makes the scales infinite or NaN")
        return float(scale)

    def take_fp8(self, scales_part: str, outputs: int, inputs: int) -> Quantized:
        """Every format stores FP8 alike, but for the name of its scales."""
        codes = self.take("weight", ["F8_E4M3"], (outputs, inputs))
        if codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF:
            raise self.error("weight", "holds a NaN")
        return self.scheme.fp8(codes, self.take_scales(scales_part, *self.scheme.grid(outputs, inputs)))

    def take_fp4(self, codes_part: str, outputs: int, inputs: int, tensor_scale: float | None = None) -> Quantized:
        codes = unpack(self.take(codes_part, ["U8"], (outputs, -(-inputs // 2))), 4, inputs)
        return self.scheme.fp4(
            codes, self.take_scales("weight_scale", *self.scheme.grid(outputs, inputs)), tensor_scale
        )

    def in_groups(self, matrix: Quantized, part: str) -> Quantized:
        """Applies the tensor that gives each input's group, if there is one."""
        if part not in self and not self.scheme.reordered:
            return matrix
        groups = self.take(part, ["I32", "I64"], (matrix.shape[1],))
        is_unset = not self.scheme.reordered and bool((groups == -1).all())  # as compressed-tensors once saved it
        if is_unset or not (matrix.scales or groups.any()):
            return matrix
        if not matrix.scales:
            raise self.error(part, "names several groups, but there are scales for only one")
        try:
            return matrix.sorted_by_group(groups)
        except ValueError as error:
            raise self.error(part, f"doesn't fit the scales: {error}") from None

    def check_all_taken(self) -> None:
        if self._parts:
            raise self.error(min(self._parts), f"has no meaning in {self.scheme}")

    def error(self, part: str, problem: str) -> StartupError:
        return StartupError(f"The tensor {self._names.get(part, f'{self.layer}.{part}')} {problem}.")
