"""Finds a model's vision tower by its `model_type`, and loads it."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.spec import ModelSpec
from headway.engine.models.vision import gemma4, pixtral, qwen, siglip
from headway.engine.models.vision.builder import TowerBuilder
from headway.engine.models.vision.pace import GPU_PACE, choose_pace
from headway.engine.models.vision.tower import VisionTower
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.tensors import CheckpointTensors, Index, RandomTensors, TensorSource
from headway.errors import StartupError
from headway_kernels.backend import Backend, Matrix
from headway_kernels.quantized import Weight
from headway_kernels.reference import ReferenceBackend

TOWERS: dict[str, Callable[[Any, TowerBuilder], VisionTower]] = {
    "idefics3": siglip.smolvlm,
    "smolvlm": siglip.smolvlm,
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4_unified,
    "mistral3": pixtral.mistral3,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
}
# Makers' checkpoints and transformers' versions name a tensor in several ways. These lead to the families' names.
RENAMINGS = {
    r"^((model|language_model)\.)+": "",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"^(vision_embedder|embed_vision\.multimodal_embedder)\.": "embed_vision.",
}
VISION_PARTS = ("vision_model.", "connector.", "vision_tower.", "multi_modal_projector.", "embed_vision.", "visual.")
UNUSED = re.compile(r"^vision_tower\.head\.|\.inv_freq$|\.position_ids$")  # SigLIP's head is for comparing with texts


def has_tower(spec: ModelSpec, source: TensorSource) -> bool:
    """Whether both config.json and the checkpoint have a tower, of a family that is listed here."""
    if not _has_vision_config(spec):
        return False
    if isinstance(source, CheckpointTensors):
        return bool(_stored_names(source.set_aside))
    return isinstance(source, RandomTensors)


def load_tower(spec: ModelSpec, weights: WeightLoader) -> VisionTower:
    """For a model that `has_tower`. Raises `StartupError` for a variant that isn't supported, or missing tensors."""
    own, names = copy.copy(weights), {}
    if isinstance(weights.source, CheckpointTensors):
        names = _stored_names(weights.source.set_aside)
        own.source = weights.source.open_part(names.values())
        names |= _stored_names(own.source.unread)  # quantised matrices now have the names of plain ones
    pace = choose_pace(weights.backend.device, weights.threads)
    build = TowerBuilder(own, names, spec.hidden_size, _type_of_activations(weights.backend), pace)
    tower = TOWERS[spec.whole_config.model_type](spec.whole_config, build)
    if own.source.unread:
        raise StartupError(f"The checkpoint has tensors that its config doesn't explain: {min(own.source.unread)!r}.")
    return tower


def tower_weights(spec: ModelSpec) -> int:
    """How many weights `load_tower` would read, or 0 if config.json has no tower. It refuses the same settings."""
    if not _has_vision_config(spec):
        return 0
    counts: list[int] = []
    weights = WeightLoader(_ShapesOnly(spec.dtype, count=0), spec.dtype, _NoPacking())
    weights.on_read = counts.append
    TOWERS[spec.whole_config.model_type](
        spec.whole_config, TowerBuilder(weights, {}, spec.hidden_size, torch.float32, GPU_PACE)
    )
    return sum(counts)


def _has_vision_config(spec: ModelSpec) -> bool:
    return spec.whole_config.model_type in TOWERS and getattr(spec.whole_config, "vision_config", None) is not None


def _stored_names(stored: Iterable[str]) -> dict[str, str]:
    """Those of a tower's tensors, by the names that the families use."""

    def rename(name: str) -> str:
        for pattern, replacement in RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        return name

    renamed = {rename(name): name for name in stored}
    return {ours: name for ours, name in renamed.items() if ours.startswith(VISION_PARTS) and not UNUSED.search(ours)}


def _type_of_activations(backend: Backend) -> torch.dtype:
    """It is the weights' on a GPU, but float32 on a CPU, and a back end shows it only by its results."""
    table = backend.pack(torch.zeros(16, 16, device=backend.device))
    return backend.embed(torch.zeros(1, dtype=torch.int64, device=backend.device), table).dtype


class _ShapesOnly(RandomTensors):
    """Not on the meta device, whose first operation imports for over a second."""

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.zeros((), dtype=dtype).expand(shape)


class _NoPacking(ReferenceBackend):
    def __init__(self) -> None:
        """It leaves torch's threads alone."""

    def pack_for_encoder(self, *weights: Weight, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        return Matrix(torch.empty(0), 0, 0)
