"""Loads a tower's layers by their names in the checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from headway.engine.models.spec import require_setting
from headway.engine.models.vision.block import AxialRope, VisionBlock
from headway.engine.models.vision.layers import Apply, Layer, Linear
from headway.engine.models.vision.pace import Pace
from headway.engine.models.vision.tiles import Pixels, Tile
from headway.engine.models.vision.tower import PatchEmbedding, Projector, VisionTower
from headway.engine.weights.loader import MatrixRef, WeightLoader
from headway.errors import StartupError
from headway_kernels.backend import Backend
from headway_kernels.encoder_layers import FullAttention, LayerNorm, Nonlinearity
from headway_kernels.quantized import Weight

NONLINEARITIES = {"gelu": Nonlinearity.GELU, "gelu_pytorch_tanh": Nonlinearity.GELU_TANH, "silu": Nonlinearity.SILU}


@dataclass(frozen=True)
class TowerBuilder:
    """Loads the layers whose names start with `prefix`.

    --quantization leaves a tower as it is stored: arithmetic bounds its products, so fewer bits would gain no time.
    """

    weights: WeightLoader
    stored_names: Mapping[str, str]  # where they differ from ours
    hidden_size: int  # the decoder's
    dtype: torch.dtype  # of the back end's activations
    pace: Pace
    prefix: str = ""

    @property
    def backend(self) -> Backend:
        return self.weights.backend

    def at(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def each(self, name: str, count: int) -> list[Self]:
        return [self.at(f"{name}.{index}") for index in range(count)]

    def small(self, name: str, *shape: int) -> Tensor:
        """In float32."""
        return self.weights.small(self._stored(name), shape)

    def table(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(MatrixRef(self._stored(name), shape)).clone()  # a view would pin the file

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        """A convolution's kernel becomes a matrix over its flattened inputs."""
        weight = self.weights.take(MatrixRef(self._stored(name), shape, transposed=transposed))
        return weight.flatten(1) if isinstance(weight, Tensor) else weight

    def linear(
        self, names: str, outputs: int, *inputs: int, bias: bool = True, activation: str | None = None
    ) -> Linear:
        """Several names, with spaces between them, give one layer with the outputs of all."""
        matrices = [self.matrix(f"{name}.weight", outputs, *inputs) for name in names.split()]
        biases = torch.cat([self.small(f"{name}.bias", outputs) for name in names.split()]) if bias else None
        return self.linear_of(*matrices, bias=biases, activation=activation)

    def linear_of(self, *matrices: Weight, bias: Tensor | None = None, activation: str | None = None) -> Linear:
        require_setting("a vision activation", activation, (None, *NONLINEARITIES))
        groups: list[Sequence[Weight]] = [matrices]
        if sum(each.shape[0] * each.shape[1] for each in matrices) > self.pace.weights:
            groups = [[each[(part,)]] for each in matrices for part in self.pace.parts(*each.shape)]
        widths = [sum(each.shape[0] for each in group) for group in groups]
        biases = [None] * len(groups) if bias is None else bias.split(widths)
        exact = self.weights.dtype == torch.float32
        parts = [
            self.backend.pack_for_encoder(*group, bias=own, exact=exact)
            for group, own in zip(groups, biases, strict=True)
        ]
        return Linear(self.backend, self.dtype, parts, NONLINEARITIES[activation] if activation else Nonlinearity.NONE)

    def layer_norm(self, name: str, size: int, epsilon: float) -> Layer:
        backend, dtype = self.backend, self.dtype
        norm = LayerNorm(self.small(f"{name}.weight", size), self.small(f"{name}.bias", size), epsilon)
        return Apply(lambda x: backend.layer_norm(x.to(dtype), norm))

    def rms_norm(self, name: str | None, size: int, epsilon: float, offset: float = 0) -> Layer:
        """Of each run of `size` numbers in a row. Without a name it has no weights."""
        backend, dtype = self.backend, self.dtype
        weight = self.small(f"{name}.weight", size) + offset if name else torch.ones(size, device=backend.device)

        def normalise(x: Tensor) -> Tensor:
            copy = x.to(dtype, copy=True)
            backend.add_rms_norm(copy.view(-1, size), None, weight, epsilon)
            return copy

        return Apply(normalise)

    def rope(self, frequencies: Tensor, *, columns_first: bool = False, sections: int = 1) -> AxialRope:
        return AxialRope(frequencies.to(self.backend.device), columns_first, sections)

    def block(
        self, qkv: Layer, attention: FullAttention, output: Layer, mlp: Layer, rope: AxialRope | None = None
    ) -> VisionBlock:
        return VisionBlock(self.backend, qkv, rope, attention, output, mlp)

    def tower(
        self,
        cut: Callable[[Pixels], list[Tile]],
        embedding: PatchEmbedding,
        blocks: Sequence[VisionBlock],
        projector: Layer,
        *earlier_projectors: Projector,
    ) -> VisionTower:
        return VisionTower(
            cut=cut,
            embedding=embedding,
            blocks=blocks,
            projectors=[Projector(len(blocks), projector), *earlier_projectors],
            hidden_size=self.hidden_size,
            dtype=self.dtype,
            device=self.backend.device,
            pace=self.pace,
        )

    def _stored(self, name: str) -> str:
        return self.stored_names.get(self.prefix + name, self.prefix + name)


def even_heads(width: int, heads: int) -> FullAttention:
    if width % heads:
        raise StartupError(f"The vision tower's {heads} heads don't divide its width, {width}.")
    return FullAttention(heads, width // heads)


def rope_frequencies(config: Any, head_size: int, count: int, default_theta: float) -> Tensor:
    """So many frequencies, falling from 1 toward 1 / theta."""
    rope = getattr(config, "rope_parameters", None) or {}
    require_setting("a vision rope_type", rope.get("rope_type"), (None, "default", "axial"))
    if head_size % 4:
        raise StartupError(f"A vision tower's rope needs a head size that 4 divides, not {head_size}.")
    theta: float = rope.get("rope_theta", default_theta)
    return torch.pow(theta, -torch.arange(count) / count)
