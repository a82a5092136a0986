"""Chooses the reader for a checkpoint's format."""

from pathlib import Path

from headway.engine.weights.tensors import CheckpointTensors, TensorSource


def open_tensors(folder: Path, *, pickled: bool = False) -> TensorSource:
    return CheckpointTensors(folder, pickled=pickled)
