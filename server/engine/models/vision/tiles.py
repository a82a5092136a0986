"""A tile: a grid of patches that attend to each other. An image is one tile, or several."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Pixels = Mapping[str, NDArray[Any]]  # what transformers' image processor makes of one image


@dataclass(frozen=True)
class Tile:
    """Its patches are taken square by square, where a square is those that end up as one token.

    Attention doesn't depend on their order, and in this one every projector merges neighbouring rows.
    """

    # [squares down, squares across, patches down, patches across, a patch's dimensions...], as a view of the pixels
    squares: Tensor

    @staticmethod
    def of_patches(patches: Tensor, side: int) -> "Tile":
        """`patches` is [rows, columns, ...], and a square has `side` of them each way."""
        height, width = patches.shape[:2]
        if height % side or width % side or not height * width:
            raise ValueError(f"The model merges patches {side} by {side}, but the image has {height} by {width}.")
        return Tile(patches.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2))

    @staticmethod
    def of_image(image: Tensor, patch_size: int, side: int) -> "Tile":
        """`image` is [channels, height, width]. As in a convolution, a rest that is less than a patch is left out."""
        patches = image.unfold(1, patch_size, patch_size).unfold(2, patch_size, patch_size)
        return Tile.of_patches(patches.permute(1, 2, 0, 3, 4), side)

    @property
    def side(self) -> int:
        return self.squares.shape[2]

    @property
    def grid(self) -> tuple[int, int]:
        """Its height and width in patches."""
        return self.squares.shape[0] * self.side, self.squares.shape[1] * self.side

    @property
    def tokens(self) -> int:
        return self.squares.shape[0] * self.squares.shape[1]

    @property
    def patch_numbers(self) -> int:
        return self.squares.shape[4:].numel()

    def places(self) -> Tensor:
        """Each patch's row and column."""
        height, width = self.grid
        rows = torch.arange(height).view(-1, 1, self.side, 1)
        columns = torch.arange(width).view(1, -1, 1, self.side)
        return torch.stack(torch.broadcast_tensors(rows, columns), dim=-1).view(-1, 2)

    def patches_at(self, places: Tensor) -> Tensor:
        """Their pixels, as one row for each."""
        return self.squares[(*(places // self.side).T, *(places % self.side).T)].flatten(1).float()
