"""Default sampling parameters: those of a model's makers, and those that the operator sets in their place."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headway.engine.weights.gguf_names import is_gguf
from headway.errors import InvalidRequestError, StartupError, starting
from headway.sampling.params import SamplingParams

logger = logging.getLogger(__name__)

FILE_NAME = "generation_config.json"
# From the names in that file to those in `SamplingParams`.
NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_tokens"
}
OPERATOR_NAMES = NAMES | {name: name for name in ("presence_penalty", "frequency_penalty", "skip_special_tokens")}


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """The checkpoint's own defaults. A bad one is passed over, since the operator may be unable to change it."""
    stored = _read_model(folder)
    defaults = {}
    for their_name, name in NAMES.items():
        if (value := stored.get(their_name)) is not None:
            if problem := _problem_with(name, value):  # else it would be blamed on every request
                logger.warning("Ignoring %s in %s: %s", their_name, FILE_NAME, problem)
            else:
                defaults[name] = value
    return defaults


def read_operator_defaults(generation_config: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What `--generation-config FOLDER` and `--override-generation-config` set. None takes a default away."""
    if unknown := [name for name in overrides if name not in OPERATOR_NAMES]:
        raise StartupError(
            f"--override-generation-config can't set {', '.join(map(repr, unknown))}. "
            f"It takes {', '.join(OPERATOR_NAMES)}."
        )
    stored = {} if generation_config in ("auto", "vllm") else _read_folder(generation_config)
    given = {**stored, **overrides}
    defaults = {}
    for their_name, name in OPERATOR_NAMES.items():
        if their_name in given:
            value = defaults[name] = given[their_name]
            if value is not None and (problem := _problem_with(name, value)):
                flag = "--override-generation-config" if their_name in overrides else "--generation-config"
                raise StartupError(f"{flag} has a bad {their_name}: {problem}")
    return defaults


def _read_model(path: Path) -> dict[str, Any]:
    if is_gguf(path):
        from headway.engine.weights.gguf.config import read_generation_config  # imported late: only GGUF needs them
        from headway.engine.weights.gguf.model import GgufModel

        return read_generation_config(GgufModel(path))
    return json.loads(file.read_bytes()) if (file := path / FILE_NAME).is_file() else {}


def _read_folder(folder: str) -> dict[str, Any]:
    with starting(f"read the {FILE_NAME} of --generation-config {folder!r}"):
        file = Path(folder).expanduser() / FILE_NAME
        if not file.is_file():
            raise StartupError(f"--generation-config must be auto, vllm or a folder with {FILE_NAME}, not {folder!r}.")
        stored = json.loads(file.read_bytes())
    if not isinstance(stored, dict):
        raise StartupError(f"The {FILE_NAME} of --generation-config {folder!r} must hold a JSON object.")
    return stored


def _problem_with(name: str, value: Any) -> str | None:
    try:
        SamplingParams(**{name: value})
    except InvalidRequestError as error:
        return str(error)
    return None
