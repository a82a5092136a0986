"""A checkpoint's image processor: it gives the frontend an image's layout, and the engine process its pixels."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headway.engine.images.decoding import Size, decode
from headway.engine.images.families import FAMILIES, ImageFamily, Settings
from headway.errors import StartupError, one_line, starting

SAMPLE_SIZE = Size(480, 640)
EDGES = ("shortest_edge", "longest_edge")
FOR_VIDEOS = ("videos_kwargs", "fps", "num_frames", "do_sample_frames")  # vLLM's users set them, and no video comes


class NoProcessorError(StartupError):
    """The checkpoint has no image processor that we can use. It can still be served as text only."""


class ImageProcessor:
    """transformers' image processor, on Pillow. Several threads may use it."""

    def __init__(self, folder: Path, settings: Settings | None) -> None:
        """`settings` is --mm-processor-kwargs. A fault in those is a plain `StartupError`."""
        try:
            self.family = _read_family(folder, {})
        except NoProcessorError:
            raise
        except Exception as error:  # damaged files raise all sorts
            raise NoProcessorError(f"The model's image processor can't be used: {one_line(error)}.") from error
        if changes := _checked_changes(settings or {}, self.family):
            with starting("apply --mm-processor-kwargs"):
                self.family = _read_family(folder, changes)

    def pixels(self, file: bytes) -> dict[str, np.ndarray]:
        """The processor's arrays for that one image, under transformers' names and in its shapes."""
        arrays = self.family.processor([decode(file)], return_tensors="np")
        return {name: np.asarray(array) for name, array in arrays.items()}


def _read_family(folder: Path, changes: Settings) -> ImageFamily:
    if not (family_type := FAMILIES.get(_read(folder / "config.json").get("model_type", ""))):
        raise NoProcessorError("This model takes no images.")
    outer = _read(folder / "processor_config.json")
    own = outer.get("image_processor") or _read(folder / "preprocessor_config.json")
    if not own or not outer.keys() >= set(family_type.needs):
        raise NoProcessorError(
            "The model's files lack the settings of its image processor (processor_config.json and "
            "preprocessor_config.json)."
        )
    if own.get("do_resize") is False or own.get("do_center_crop"):
        raise NoProcessorError(
            "The model's image processor crops images or doesn't resize them, which isn't supported."
        )
    family = family_type(outer, {name: value for name, value in own.items() if value is not None}, changes)
    family.layout(SAMPLE_SIZE, family.tokens)  # so that a bad setting shows now
    return family


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _checked_changes(settings: Settings, family: ImageFamily) -> Settings:
    """As in transformers, they may stand under `images_kwargs`."""
    changes = {name: value for name, value in settings.items() if name not in FOR_VIDEOS}
    if isinstance(changes.get("images_kwargs"), Mapping):
        changes |= changes.pop("images_kwargs")
    for name, value in changes.items():
        if name not in family.adjustable:
            known = ", ".join(family.adjustable)
            raise StartupError(f"For this model, --mm-processor-kwargs can set {known}, but not {name!r:.80}.")
        if wanted := _unmet_by(value, family.adjustable[name]):
            raise StartupError(f"In --mm-processor-kwargs, {name} must be {wanted}, not {value!r:.200}.")
    return changes


def _unmet_by(value: object, kind: type) -> str | None:
    """What a setting of that kind has to be, if the value isn't."""
    if kind is bool:
        return None if isinstance(value, bool) else "true or false"
    if kind is dict:
        edges = value.items() if isinstance(value, dict) else ()
        is_size = edges and all(name in EDGES and not _unmet_by(each, int) for name, each in edges)
        return None if is_size else 'like {"longest_edge": 1024}'
    is_number = isinstance(value, int | float) and type(value) in (int, kind) and value > 0
    return None if is_number else "an integer above 0" if kind is int else "a number above 0"
