"""The constants of the layers that a `Backend` computes: their shapes, settings and small float32 tensors."""

import math
from dataclasses import dataclass

from torch import Tensor

UNIT_EPSILON = 1e-6  # under the root, when the delta rule's queries and keys are brought to unit length


@dataclass(frozen=True, slots=True)
class Activation:
    """What a gate g makes of a value u: g * sigmoid(g * (slope + cubic * g * g)) * (u + offset)."""

    slope: float = 1
    cubic: float = 0
    offset: float = 0
    limit: float = math.inf  # first, g is capped at this, and u is kept within plus and minus this
    only_sigmoid: bool = False  # leaves out the first factor. Only `Backend.apply_gate` takes it


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
SIGMOID = Activation(only_sigmoid=True)


@dataclass(frozen=True, slots=True)
class Routing:
    """How a mixture's router turns its logits into scores, and those into a choice of experts with weights."""

    top_k: int
    normalise: bool = True  # the chosen scores, so that they add up to 1
    sigmoid: bool = False  # and not a softmax
    bias: Tensor | None = None  # [experts]: it is added to the scores for the choice, but not for the weights
    groups: int = 1  # of neighbouring experts. Each counts as the sum of its best two
    top_groups: int = 1  # only the experts of so many groups can be chosen
    scales: Tensor | None = None  # [experts]: the last factor of each one's weight


@dataclass(frozen=True, slots=True)
class Heads:
    """The shape of an attention layer."""

    queries: int
    kv: int
    size: int
    latent: int = 0  # if not 0, there is one KV head, and a value is the last so many numbers of its key

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries // self.kv

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def cached_vectors(self) -> int:
        """How many keys and values a token has in the cache."""
        return 1 if self.latent else 2 * self.kv


@dataclass(frozen=True, slots=True)
class Attention:
    """The constants of one attention layer. A row of its `qkv` has gates, queries, keys and values, if it has each."""

    heads: Heads
    angles: Tensor  # [positions, n]: n / 2 cosines, then the sines. They rotate the first n numbers of each head
    window: int | None = None  # how many tokens a query sees, itself included
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    scale: float | None = None  # of the scores. By default it is 1 / sqrt(head size)
    query_scales: Tensor | None = None  # [positions]: a further factor, applied to the queries as they are rotated
    sinks: Tensor | None = None  # [query heads]: the final score of one more key, whose value is zero
    value_norm: bool = False  # an RMS norm without weights
    gated: bool = False  # each output is multiplied by the sigmoid of its gate
    shares_kv: bool = False  # it has no keys and values, and reads those that an earlier layer has cached
    both_ways: bool = False  # a query sees up to its entry of the batch's `last_keys`. A window hides only earlier keys
    # Multimodal rope: how many pairs of numbers turn by a token's second axis, and how many by its third. They are the
    # pairs 1, 4, 7... and 2, 5, 8... All others go by its first axis.
    sections: tuple[int, int] | None = None

    @property
    def score_scale(self) -> float:
        return self.heads.size**-0.5 if self.scale is None else self.scale

    @property
    def row_parts(self) -> tuple[int, int, int, int]:
        """The widths of the gates, queries, keys and values."""
        heads = self.heads
        queries, keys = heads.queries * heads.size, 0 if self.shares_kv else heads.kv * heads.size
        return queries * self.gated, queries, keys, 0 if heads.latent else keys


@dataclass(frozen=True, slots=True)
class DeltaHeads:
    """The shape of a gated delta layer. Neighbouring value heads share a head of queries and keys."""

    keys: int
    values: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, keys and values."""
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def state_rows(self) -> int:
        """A state is rows of `value_size` float32: a matrix for each value head, then the convolution's last inputs."""
        return self.values * self.key_size + math.ceil((self.taps - 1) * self.channels / self.value_size)

    def rows_in(self, block_bytes: int) -> int:
        """How many of a state's rows a block holds."""
        return block_bytes // (4 * self.value_size)


@dataclass(frozen=True, slots=True)
class GatedDelta:
    """The constants of one gated delta layer. A row of its input has queries, keys, values, gates, `b` and `a`.

    For each token and value head, with q and k of unit length, the state S and the output o are:

        S *= exp(decay_rate * softplus(a + decay_bias))
        S += outer(k, sigmoid(b) * (v - k S))
        o = norm(q S / sqrt(key size)) * silu(gate)
    """

    heads: DeltaHeads
    first_row: int  # of its own in a sequence's state, which has the rows of all layers
    convolution: Tensor  # [taps, channels], with the newest input's tap last. SiLU follows it
    decay_rates: Tensor  # [value heads], negative
    decay_biases: Tensor  # [value heads]
    norm: Tensor  # [value size]
    epsilon: float

    @property
    def row_parts(self) -> tuple[int, int, int, int]:
        """The widths of the convolution's channels, the gates, `b` and `a`."""
        heads = self.heads
        return heads.channels, heads.values * heads.value_size, heads.values, heads.values
