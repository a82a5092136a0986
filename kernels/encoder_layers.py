"""The constants of the layers that encoders and vision towers add to those in layers.py."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Nonlinearity(IntEnum):
    """An activation without a gate. cpu/native/rows/nonlinearity.h has the same numbers."""

    NONE, GELU, GELU_TANH, RELU, SILU = range(5)


@dataclass(frozen=True, slots=True)
class LayerNorm:
    """Brings a row to a mean of 0 and a variance of 1, and then applies the weight and the bias."""

    weight: Tensor  # [size], float32
    bias: Tensor | None  # the same
    epsilon: float


@dataclass(frozen=True, slots=True)
class FullAttention:
    """Attention in which each row of an input sees all of them. A row of its `qkv` has queries, keys and values.

    `distance_bias` is float32, [heads, 2 * reach + 1]. Its column `reach + d` is added to the scaled score of a query
    that comes `d` rows after its key. Distances beyond the reach take the first or the last column.
    """

    heads: int
    head_size: int
    scale: float | None = None  # of the scores. By default it is 1 / sqrt(head size)
    distance_bias: Tensor | None = None

    @property
    def width(self) -> int:
        """Of the output, and of each of the three parts of `qkv`."""
        return self.heads * self.head_size

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale

    @property
    def reach(self) -> int:
        return 0 if self.distance_bias is None else self.distance_bias.shape[1] // 2


@dataclass(frozen=True, slots=True)
class AttentionSlice:
    """Some of the work of a `FullAttention`: these heads of these rows' queries. Its keys and values are still all.

    A slice reads the keys and values of each of its heads, so few heads of many rows are quicker than the reverse.
    """

    rows: range
    heads: range


def bounds_of(only: AttentionSlice | None, rows: int, layer: FullAttention) -> tuple[int, int, int, int]:
    """Where its rows begin and end, and then its heads. As in Python's slices, an end may lie beyond the last."""
    if only is None:
        return 0, rows, 0, layer.heads
    if any(each.start < 0 or each.step != 1 for each in (only.rows, only.heads)):
        raise ValueError(f"A slice of attention takes neighbouring rows and heads, counted from 0, unlike {only}.")
    return only.rows.start, min(only.rows.stop, rows), only.heads.start, min(only.heads.stop, layer.heads)
