"""A vision transformer with its projector, which encodes an image in short pieces of work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headway.engine.models.vision.activations import Activations
from headway.engine.models.vision.block import VisionBlock
from headway.engine.models.vision.layers import Layer
from headway.engine.models.vision.pace import Pace, Paced
from headway.engine.models.vision.tiles import Pixels, Tile

MAX_GATHERED_PATCHES = 512  # the host gathers their pixels, even for a GPU

PositionEmbedding = Callable[[Tensor, tuple[int, int]], Tensor]  # from some patches' places, and their tile's grid


@dataclass(frozen=True, kw_only=True)
class PatchEmbedding:
    """norm(layer(a patch's pixels) + its position's embedding)"""

    inputs: int
    width: int
    layer: Layer
    positions: PositionEmbedding | None = None
    norm: Layer | None = None

    def forward(self, patches: Tensor, places: Tensor, grid: tuple[int, int]) -> Paced[Tensor]:
        x = yield from self.layer.forward(patches)
        if self.positions:
            x += self.positions(places, grid)
        return (yield from self.norm.forward(x)) if self.norm else x


class Projector(NamedTuple):
    """Makes a row of the decoder's width from each square of patches, once they have passed so many blocks."""

    depth: int
    layer: Layer


@dataclass(frozen=True, kw_only=True)
class VisionTower:
    cut: Callable[[Pixels], list[Tile]]
    embedding: PatchEmbedding
    blocks: Sequence[VisionBlock]
    projectors: Sequence[Projector]  # whose outputs are put side by side
    hidden_size: int  # the decoder's
    dtype: torch.dtype
    device: torch.device
    pace: Pace

    @torch.inference_mode()
    def encode(self, pixels: Pixels) -> Paced[Tensor]:
        """A row for each of the image's placeholders. Raises `ValueError` for pixels that don't suit the model.

        All of its state is the generator's, so any number of images can be under way, and closing one frees it.
        """
        tiles = self.cut(pixels)
        tokens, width = [tile.tokens for tile in tiles], len(self.projectors) * self.hidden_size
        features = torch.empty(sum(tokens), width, dtype=self.dtype, device=self.device)
        for tile, own in zip(tiles, features.split(tokens), strict=True):
            yield from self._encode_tile(tile, own)
        return features

    def _encode_tile(self, tile: Tile, features: Tensor) -> Paced[None]:
        activations = yield from self._embed(tile)
        for depth in range(len(self.blocks) + 1):
            if depth:
                yield from self.blocks[depth - 1].run(activations, self.pace)
            for projector, own in zip(self.projectors, features.split(self.hidden_size, dim=1), strict=True):
                if projector.depth == depth:
                    yield from self._project(projector.layer, activations.hidden, own)
        yield from activations.release()

    def _embed(self, tile: Tile) -> Paced[Activations]:
        if tile.patch_numbers != self.embedding.inputs:
            raise ValueError(f"The model takes patches of {self.embedding.inputs} numbers, not {tile.patch_numbers}.")
        places, attention = tile.places(), self.blocks[0].attention if self.blocks else None
        activations = Activations(places.to(self.device), self.embedding.width, attention, self.dtype, self.pace)
        for rows in self.pace._replace(rows=min(self.pace.rows, MAX_GATHERED_PATCHES)).stripes(len(places)):
            patches = tile.patches_at(places[rows]).to(self.device)
            activations.hidden[rows] = yield from self.embedding.forward(patches, activations.places[rows], tile.grid)
        return activations

    def _project(self, layer: Layer, hidden: Tensor, features: Tensor) -> Paced[None]:
        squares = hidden.unflatten(0, (len(features), -1))
        for rows in self.pace.stripes(len(features)):
            features[rows] = yield from layer.forward(squares[rows].flatten(0, 1))
