"""Turns the hidden states of each input into one row: its embedding, or its score."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from headway.engine.models.layers.linear import Linear
from headway.engine.pooling import PoolingMethod
from headway.engine.weights.loader import MatrixRef, WeightLoader
from headway.engine.weights.sentence_modules import DenseModule
from headway.engine.weights.sources import open_module_tensors
from headway.errors import StartupError

WIDEST_LOOP = 64  # the most floats that one turn of torch's vectorised loops takes


@dataclass(frozen=True)
class Dense:
    """A linear layer after pooling. `dtype` is the type that the back end takes activations in."""

    linear: Linear
    dtype: torch.dtype
    has_tanh: bool

    def forward(self, x: Tensor) -> Tensor:
        out = self.linear.forward(x.to(self.dtype).contiguous()).float()
        if not self.has_tanh:
            return out
        # Padded, since torch may compute a tensor's last few elements by scalar code that rounds differently.
        return functional.pad(out, [0, -out.shape[1] % WIDEST_LOOP]).tanh_()[:, : out.shape[1]]


@dataclass(frozen=True)
class Pooler:
    """Pools by its method, and runs the head. On the CPU kernels, an input's bits don't depend on the others."""

    method: PoolingMethod
    head: Sequence[Dense] = ()

    def forward(self, hidden: Tensor, row_starts: Tensor) -> Tensor:
        """[inputs, size], in float32. `row_starts` has each input's first row, and then the number of rows."""
        x = _pool(self.method, hidden, row_starts)
        for dense in self.head:
            x = dense.forward(x)
        return x.contiguous()


def load_dense(
    weights: WeightLoader, name: str, outputs: int, inputs: int, *, has_bias: bool = True, has_tanh: bool = False
) -> Dense:
    """It is never rounded: it runs once for an input, and its errors would go straight into the result."""
    backend, bias = weights.backend, weights.vector(f"{name}.bias", outputs) if has_bias else None
    matrix = backend.pack(weights.read(MatrixRef(f"{name}.weight", (outputs, inputs))), bias=bias)
    return Dense(Linear(backend, matrix), weights.activation_dtype, has_tanh)


def load_dense_module(module: DenseModule, model: WeightLoader) -> Dense:
    """One of sentence-transformers', whose weights lie beside the model's."""
    try:
        weights = WeightLoader(open_module_tensors(module.folder, model.source), model.dtype, model.backend)
        shape = module.outputs, module.inputs
        return load_dense(weights, "linear", *shape, has_bias=module.has_bias, has_tanh=module.has_tanh)
    except StartupError as error:
        raise StartupError(f"Can't load the module in {module.folder}. {error}") from error


def _pool(method: PoolingMethod, hidden: Tensor, row_starts: Tensor) -> Tensor:
    starts, ends = row_starts[:-1], row_starts[1:]
    if method in ("cls", "last"):
        return hidden.index_select(0, starts if method == "cls" else ends - 1).float()
    # A bag goes through its own rows in their order, so one call serves all inputs and no sum depends on the batch.
    rows, lengths = torch.arange(len(hidden), device=hidden.device), ends - starts
    if method == "max":
        return functional.embedding_bag(rows, hidden.float(), starts, mode="max")
    if method == "weighted_mean":  # the nth token counts n times
        counts = rows + 1 - starts.repeat_interleave(lengths, output_size=len(rows))
        sums = functional.embedding_bag(rows, hidden.float() * counts[:, None], starts, mode="sum")
        return sums / (lengths * (lengths + 1) // 2)[:, None]
    sums = functional.embedding_bag(rows, hidden.float(), starts, mode="sum")
    return sums / (lengths if method == "mean" else lengths.sqrt())[:, None]
