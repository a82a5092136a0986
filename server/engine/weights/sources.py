"""Chooses the reader for a checkpoint's format."""

from pathlib import Path

from headway.engine.weights.gguf_names import is_gguf
from headway.engine.weights.tensors import CheckpointTensors, TensorSource


def open_tensors(path: Path, *, pickled: bool = False) -> TensorSource:
    """`path` is a model's folder, or its GGUF file."""
    if is_gguf(path):
        from headway.engine.weights.gguf.tensors import GgufTensors  # imported late: only GGUF needs the gguf package

        return GgufTensors(path)
    return CheckpointTensors(path, pickled=pickled)
