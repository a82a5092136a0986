"""Reads --pooler-config, which has vLLM's keys, and overrides how the checkpoint says that it pools."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from headway.engine.pooling import PoolingMethod, PoolingTask
from headway.errors import StartupError

T = TypeVar("T")

METHODS: dict[str, PoolingMethod] = {"CLS": "cls", "MEAN": "mean", "LAST": "last"}
TASKS: dict[str, PoolingTask] = {"embed": "embed", "classify": "classify"}
SWITCHES = {True: True, False: False}
KEYS = ("task", "pooling_type", "seq_pooling_type", "use_activation", "normalize", "activation", "dimensions")


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """None leaves a setting to the checkpoint."""

    task: PoolingTask | None = None
    method: PoolingMethod | None = None
    normalizes: bool | None = None  # an embedding
    activates: bool | None = None  # a score
    dimensions: int | None = None


def read_pooler_config(fields: Mapping[str, Any]) -> PoolerConfig:
    """`use_activation` is vLLM's newer name for both `normalize` and `activation`."""
    for key, value in fields.items():
        if key not in KEYS and value is not None and value is not False:
            raise StartupError(f"--pooler-config doesn't support {key!r}. Its keys are: {', '.join(KEYS)}.")
    if (dimensions := fields.get("dimensions")) is not None and not (type(dimensions) is int and dimensions > 0):
        raise StartupError(f"dimensions in --pooler-config must be a whole number above 0, not {dimensions!r}.")
    return PoolerConfig(
        task=_one_of(TASKS, fields, "task"),
        method=_one_of(METHODS, fields, "pooling_type", "seq_pooling_type"),
        normalizes=_one_of(SWITCHES, fields, "use_activation", "normalize"),
        activates=_one_of(SWITCHES, fields, "use_activation", "activation"),
        dimensions=dimensions,
    )


def _one_of(choices: Mapping[Any, T], fields: Mapping[str, Any], *keys: str) -> T | None:
    """The choice that is named under any of these keys, which are synonyms."""
    chosen = set()
    for key in keys:
        if (value := fields.get(key)) is None:
            continue
        if not isinstance(value, str | bool) or value not in choices:
            known = " or ".join(each if isinstance(each, str) else str(each).lower() for each in choices)
            raise StartupError(f"{key} in --pooler-config must be {known}, not {value!r}.")
        chosen.add(choices[value])
    if len(chosen) > 1:
        raise StartupError(f"{' and '.join(keys)} in --pooler-config contradict each other. Leave one out.")
    return chosen.pop() if chosen else None
