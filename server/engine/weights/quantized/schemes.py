"""Says how a matrix is quantised, whatever its format, and builds the `Quantized` from its codes and scales."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from headway_kernels.quantized import Factor, Quantized

ALL = -1  # a block's extent, if it covers the matrix
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1's values, as integers


@dataclass(frozen=True)
class Scheme:
    """A type of codes, and the blocks of outputs and inputs that share a scale. By default, all of them do."""

    codes: Literal["int4", "int8", "FP8", "MXFP4", "NVFP4"]
    block: tuple[int, int] = (ALL, ALL)
    symmetric: bool = True  # it needs no zero points
    exponents: bool = False  # its scales may be stored as powers of two, in a byte each
    reordered: bool = False  # it needs a tensor that gives each input's group

    @property
    def bits(self) -> int:
        return 8 if self.codes.endswith("8") else 4

    @property
    def packed_bits(self) -> float:
        """About how many a weight takes in memory, with its share of its group's scale and offset."""
        group_bits = 16 if self.symmetric else 40
        return self.bits + (0 if self.block[1] == ALL else group_bits / self.block[1])

    def __str__(self) -> str:
        outputs, inputs = self.block
        if self.codes.endswith("FP4"):
            return self.codes
        if inputs == ALL:
            return f"{self.codes} by {'tensor' if outputs == ALL else 'channel'}"
        return f"{self.codes} in {f'groups of {inputs}' if outputs == 1 else f'blocks of {outputs}x{inputs}'}"

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of a matrix's scales. The last block in each direction may be short."""
        rows, columns = self.block
        return 1 if rows == ALL else -(-outputs // rows), 1 if columns == ALL else -(-inputs // columns)

    def fp8(self, codes: Tensor, scales: Tensor) -> Quantized:
        return self._scaled(Quantized(codes=codes, bits=8), scales)

    def fp4(self, codes: Tensor, scales: Tensor, tensor_scale: float | None = None) -> Quantized:
        """Only NVFP4 has a `tensor_scale`."""
        matrix, size = Quantized(codes=codes, bits=4, table=DOUBLED_FP4), self.block[1]
        if tensor_scale is None:
            return replace(matrix, scales=(Factor(scales / 2, size),))
        return replace(matrix, scales=(Factor(scales, size),), output_scales=torch.full([len(codes)], tensor_scale / 2))

    def integers(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Quantized:
        """Weights of `(code - zero) * scale`. Codes and zero points are uint8, and without `zeros` zero is midway."""
        middle = 1 << self.bits - 1
        if self.bits == 8:
            matrix = Quantized(codes=as_signed(codes), bits=8)
        else:
            matrix = Quantized(codes=codes, bits=4, zero_point=middle)
        matrix = self._scaled(matrix, scales)
        if zeros is None or bool((zeros == middle).all()):
            return matrix
        # The sign goes with the scale, since an int8 can't hold the negative of -128.
        steps = self._for_each_output(as_signed(zeros) if self.bits == 8 else zeros.view(torch.int8), len(codes))
        if matrix.scales:
            values, size = matrix.scales[0]
            return replace(matrix, zero_point=0, offsets=(Factor(steps, size), Factor(-values, size)))
        return replace(matrix, zero_point=0, offsets=(Factor(-steps.half(), codes.shape[1]),))

    def _scaled(self, matrix: Quantized, scales: Tensor) -> Quantized:
        scales = self._for_each_output(scales, len(matrix.codes))
        if scales.shape[1] == 1:
            return replace(matrix, output_scales=scales[:, 0].float())
        return replace(matrix, scales=(Factor(scales, self.block[1]),))

    def _for_each_output(self, grid: Tensor, outputs: int) -> Tensor:
        rows = outputs if self.block[0] == ALL else self.block[0]
        return grid.contiguous() if rows == 1 else grid[torch.arange(outputs) // rows]


MXFP4 = Scheme("MXFP4", (1, 32), exponents=True)
NVFP4 = Scheme("NVFP4", (1, 16))
BY_CHANNEL = (1, ALL)


def as_signed(codes: Tensor) -> Tensor:
    """From uint8 to the int8 that is 128 less."""
    return (codes ^ 0x80).view(torch.int8)


def as_unsigned(codes: Tensor, bits: int) -> Tensor:
    """From int8 to uint8, with zero midway among the codes of so many bits."""
    return codes.view(torch.uint8) + (1 << bits - 1)
