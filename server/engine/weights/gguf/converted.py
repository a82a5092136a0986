"""One of transformers' tensors as a GGUF holds it, with what it takes to undo llama.cpp's converter."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headway.engine.weights.gguf.header import StoredTensor
from headway.errors import StartupError

Places = NDArray[np.int64]


@dataclass(frozen=True)
class Converted:
    """Rows and inputs are put in order without touching codes. Only what has to be `restore`d becomes plain numbers."""

    stored: StoredTensor
    rows: Places | None = None  # where each of its rows is stored
    inputs: Places | None = None  # which input each stored column takes
    is_transposed: bool = False  # transformers keeps GPT-2's matrices as [inputs, outputs]
    restore: Callable[..., Tensor] | None = None  # takes the stored numbers, and then those of the `others`
    others: tuple[StoredTensor, ...] = ()
    restored_shape: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape if self.rows is None else (len(self.rows), *self.stored.shape[1:])
        return self.restored_shape or (shape[::-1] if self.is_transposed else shape)

    def reshaped(self, *shape: int) -> "Converted":
        return replace(self, stored=replace(self.stored, shape=shape))


def check_size(stored: StoredTensor, size: int, dimension: int = 0) -> None:
    """For a tensor that is taken apart or reordered, where the check of the results' shapes would come too late."""
    if stored.shape[dimension] != size:
        raise StartupError(
            f"The tensor {stored.name} in {stored.file.path} has shape {stored.shape}, but the model's metadata "
            f"implies {size} {'columns' if dimension else 'rows'}."
        )


def split_rows(stored: StoredTensor, **sizes: int) -> dict[str, Converted]:
    """Takes apart what the converter has joined, into so many rows under each name."""
    check_size(stored, sum(sizes.values()))
    stops = np.cumsum(list(sizes.values())).tolist()
    return {name: Converted(stored.part(stop - sizes[name], stop)) for name, stop in zip(sizes, stops, strict=True)}
