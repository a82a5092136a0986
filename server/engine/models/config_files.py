"""Reads a model's spec from the file that describes it, which is a config.json or a GGUF."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from headway.engine.models.loader import read_spec
from headway.engine.models.registry import family_of
from headway.engine.models.spec import ModelSpec, make_spec
from headway.engine.models.tasks import TaskFlags, with_task
from headway.engine.pooler_config import read_pooler_config
from headway.engine.weights.gguf_names import is_gguf
from headway.errors import starting


def spec_from(
    file: Path,
    *,
    trust_remote_code: bool = False,
    runner: str = "auto",
    convert: str = "auto",
    pooler_config: Mapping[str, Any] | None = None,
) -> ModelSpec:
    """The keyword arguments are the flags of those names."""
    flags = TaskFlags(runner, convert, read_pooler_config(pooler_config or {}))
    with starting(f"read {file}"):
        if is_gguf(file):
            return with_task(_gguf_spec(file), flags, folder=None)
        return with_task(read_spec(file, trust_remote_code=trust_remote_code), flags, file.parent)


def _gguf_spec(file: Path) -> ModelSpec:
    from headway.engine.weights.gguf.config import read_config  # imported late: only GGUF needs the gguf package
    from headway.engine.weights.gguf.model import GgufModel

    raw = read_config(GgufModel(file))
    config = transformers.AutoConfig.for_model(**raw)
    family = family_of(config.model_type, config.get_text_config().model_type)
    assert family
    family = replace(family, rope_types=(*family.rope_types, "longrope"))  # which stands in for Llama 3's rope
    return make_spec(family, config, raw)
