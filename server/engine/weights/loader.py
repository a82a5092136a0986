"""Takes weights from a checkpoint of any format to the back end. Every layer gets its own from a `WeightLoader`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.weights.rounding import Rounding
from headway.engine.weights.tensors import Index, TensorSource
from headway_kernels.backend import Backend, Matrix
from headway_kernels.layers import SILU, Activation
from headway_kernels.quantized import Quantized, Weight, map_outputs


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class MatrixRef:
    """A matrix in the checkpoint: its name, the shape that config.json implies, and the part that this rank holds."""

    name: str
    shape: tuple[int, ...]
    index: Index = ()
    transposed: bool = False  # plain numbers are stored as [inputs, outputs], as in GPT-2. Codes never are
    rows: Tensor | None = None  # of those that `index` leaves, the outputs that are wanted, in the order wanted


class WeightLoader:
    """Loads a model's weights onto the back end's device. Those that are stored quantised keep their codes.

    Layers ask for their matrices by name, with `load` and `load_gated`. Those that have to rearrange or compare the
    numbers first use `take` or `read`, and then one of the `pack` methods.

    A `rounding` quantises a checkpoint of plain numbers. With `dequantizes`, a quantised one becomes plain numbers,
    and an encoder's products are exact too.
    """

    def __init__(
        self,
        source: TensorSource,
        dtype: torch.dtype,
        backend: Backend,
        rounding: Rounding | None = None,
        *,
        dequantizes: bool = False,
    ) -> None:
        self.source = source
        self.dtype = dtype
        self.backend = backend
        self._rounding = rounding
        self._dequantizes = dequantizes
        self._left_out: set[str] = set()
        self.threads = 1  # for rounding
        self.on_read: Callable[[int], None] = lambda count: None

    @property
    def name(self) -> str:
        """What the weights are kept in, for the log."""
        if self._rounding:
            return self._rounding.name
        return name_of(self.dtype) if self._dequantizes or not self.source.format else self.source.format.description

    @property
    def bits(self) -> float:
        """About how many a weight takes."""
        if self._rounding:
            return self._rounding.bits
        return 8 * self.dtype.itemsize if self._dequantizes or not self.source.format else self.source.format.bits

    @property
    def activation_dtype(self) -> torch.dtype:
        """The type in which the back end takes and gives activations, with weights of this `dtype`."""
        device = self.backend.device
        table = self.backend.pack(torch.zeros(1, 1, dtype=self.dtype, device=device))
        return self.backend.embed(torch.zeros(1, dtype=torch.int64, device=device), table).dtype

    def load(self, *matrices: MatrixRef, bias: Tensor | None = None) -> Matrix:
        """One matrix with the outputs of all these, in their order."""
        return self.pack(*map(self.take, matrices), bias=bias)

    def load_gated(self, gate: MatrixRef, up: MatrixRef) -> Matrix:
        return self.pack_gated(self.take(gate), self.take(up))

    def load_for_encoder(self, *matrices: MatrixRef, bias: Tensor | None = None) -> Matrix:
        """Like `load`, for products that always have many rows."""
        weights = list(map(self.take, matrices))
        parts = [self._rounded(*weights)] if self._rounding else weights
        return self.backend.pack_for_encoder(*parts, bias=bias, exact=self._dequantizes)

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        return self.backend.pack(*([self._rounded(*weights)] if self._rounding else weights), bias=bias)

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = SILU) -> Matrix:
        if self._rounding:  # together, so that they share their inputs' scales
            both, outputs = self._rounded(gate, up), gate.shape[0]
            gate, up = both[(slice(outputs),)], both[(slice(outputs, None),)]
        return self.backend.pack_gated(gate, up, bias, activation)

    def pack_finely(self, weight: Weight) -> Matrix:
        """For a matrix whose errors cost far more than others': embeddings, and latent attention's up projections."""
        if self._rounding and self._rounding.round_finely and isinstance(weight, Tensor):
            weight = self._rounding.round_finely(weight, self.threads)
        return self.backend.pack(weight)

    def take(self, matrix: MatrixRef) -> Weight:
        """Reads a matrix as its codes if it has any, and otherwise as numbers in `dtype`."""
        weight = self._take_in_stored_order(matrix)
        return weight if (rows := matrix.rows) is None else map_outputs(weight, lambda tensor: tensor[rows])

    def _take_in_stored_order(self, matrix: MatrixRef) -> Weight:
        self.on_read(math.prod(matrix.shape))
        if not (quantized := self.source.read_quantized(matrix.name, matrix.shape)):
            if matrix.transposed:
                stored = self.source.read(matrix.name, matrix.shape[::-1], (), self.dtype, self.backend.device)
                return stored.T[matrix.index].contiguous()
            return self.source.read(matrix.name, matrix.shape, matrix.index, self.dtype, self.backend.device)
        own = quantized[matrix.index].to(self.backend.device)
        return own.dequantize().to(self.dtype) if self._dequantizes else own

    def take_stacked(self, stack: MatrixRef) -> Iterator[Weight]:
        """Each whole matrix of a tensor whose shape is [experts, outputs, inputs]."""
        count, outputs, inputs = stack.shape
        if _of_expert(stack.name, 0) in self.source.unread:  # as a source presents a stack of codes
            yield from (self.take(MatrixRef(_of_expert(stack.name, each), (outputs, inputs))) for each in range(count))
            return
        self.on_read(math.prod(stack.shape))
        stored_shape = (count, inputs, outputs) if stack.transposed else stack.shape
        for matrix in self.source.read(stack.name, stored_shape, (), self.dtype, self.backend.device):
            yield matrix.T if stack.transposed else matrix

    def read(self, matrix: MatrixRef) -> Tensor:
        """Reads a matrix as numbers in `dtype`, however it is stored."""
        weight = self.take(matrix)
        return weight if isinstance(weight, Tensor) else weight.dequantize().to(self.dtype)

    def vector(self, name: str, size: int, index: Index = ()) -> Tensor:
        """A bias or a norm's weights, in float32."""
        return self.small(name, (size,), index)

    def small(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        """A tensor that is never quantised, in float32."""
        self.on_read(math.prod(shape))
        return self.source.read(name, shape, index, torch.float32, self.backend.device)

    def leave_out(self, name: str) -> None:
        """Treats this tensor as if the checkpoint didn't have it."""
        self._left_out.add(name)

    def __contains__(self, name: str) -> bool:
        is_unread = name in self.source.unread or _of_expert(name, 0) in self.source.unread
        return is_unread and name not in self._left_out

    def _rounded(self, *weights: Weight) -> Quantized:
        plain = [each for each in weights if isinstance(each, Tensor)]
        assert self._rounding
        assert len(plain) == len(weights)  # nothing is rounded twice
        return self._rounding.round(torch.cat(plain) if len(plain) > 1 else plain[0], self.threads)


def _of_expert(stack: str, number: int) -> str:
    """The name of one expert's matrix, from that of the stack."""
    experts, _, projection = stack.rpartition(".")
    return f"{experts}.{number}.{projection}.weight"
