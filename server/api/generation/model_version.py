"""Names the weights that a server answers with, so that a stored batch is never answered by others."""

import hashlib
import os
from pathlib import Path

from headway.engine.config import EngineConfig

WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
SAMPLES, SAMPLE_BYTES = 64, 1024  # from each file, since reading all of it could take minutes
# The settings that change the numbers, each with the value that doesn't.
ROUNDINGS = {"quantization": None, "dtype": "auto", "kv_cache_dtype": "auto"}


def model_version(config: EngineConfig, checkpoint: Path) -> str:
    """Its revision, and how it is rounded. `checkpoint` is the folder or the GGUF file that was loaded."""
    parts = [_revision(checkpoint)]
    parts += [f"{name} {value}" for name, plain in ROUNDINGS.items() if (value := getattr(config, name)) != plain]
    return ", ".join(parts + ["dummy weights"] * (config.load_format == "dummy"))


def _revision(checkpoint: Path) -> str:
    """The hub's commit. Other files are known by their content, so a copy counts as the same, wherever it lies."""
    for folder in (checkpoint, *checkpoint.parents):
        if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
            return f"revision {folder.name / checkpoint.relative_to(folder)}"
    weights = [path for path in sorted(checkpoint.glob("*")) if path.suffix in WEIGHT_SUFFIXES and path.is_file()]
    digest = hashlib.sha256()
    for path in [checkpoint] if checkpoint.is_file() else weights:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for sample in range(SAMPLES):
                digest.update(os.pread(file.fileno(), SAMPLE_BYTES, size * sample // SAMPLES))
    return f"weights {digest.hexdigest()[:16]}"
