"""Reads a model's spec from the file that describes it, which is a config.json or a GGUF."""

from dataclasses import replace
from pathlib import Path

import transformers

from headway.engine.models.loader import read_spec
from headway.engine.models.registry import family_of
from headway.engine.models.spec import ModelSpec, make_spec
from headway.engine.weights.gguf_names import is_gguf
from headway.errors import starting


def spec_from(file: Path, *, trust_remote_code: bool = False) -> ModelSpec:
    with starting(f"read {file}"):
        return _gguf_spec(file) if is_gguf(file) else read_spec(file, trust_remote_code=trust_remote_code)


def _gguf_spec(file: Path) -> ModelSpec:
    from headway.engine.weights.gguf.config import read_config  # imported late: only GGUF needs the gguf package
    from headway.engine.weights.gguf.model import GgufModel

    raw = read_config(GgufModel(file))
    config = transformers.AutoConfig.for_model(**raw)
    family = family_of(config.model_type, config.get_text_config().model_type)
    assert family
    family = replace(family, rope_types=(*family.rope_types, "longrope"))  # which stands in for Llama 3's rope
    return make_spec(family, config, raw)
