"""Decides whether a model generates, embeds or scores, and how it pools.

As in vLLM, the flags go first, then sentence-transformers' files, and then the name of the architecture.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from headway.engine.models.spec import ModelSpec
from headway.engine.pooler_config import PoolerConfig
from headway.engine.pooling import PoolingMethod, PoolingSpec, PoolingTask
from headway.engine.weights.sentence_modules import SentenceModules, has_pooling_module, read_modules, torch_class
from headway.errors import StartupError

Task = PoolingTask | Literal["generate"]

GENERATES_TEXT = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")
PRETRAINS = re.compile(r"(ForMaskedLM|ForPreTraining)$")


@dataclass(frozen=True)
class TaskFlags:
    """--runner, --convert and --pooler-config. Those that contradict each other are refused."""

    runner: str
    convert: str
    pooler: PoolerConfig

    def __post_init__(self) -> None:
        if self.runner == "generate" and (self.task or self.pooler != PoolerConfig()):
            flag = f"--convert {self.convert}" if self.convert in ("embed", "classify") else "--pooler-config"
            raise StartupError(f"{flag} is for a pooling model, so it contradicts --runner generate.")
        if self.pooler.task not in (None, self.task):
            raise StartupError(f"The task {self.pooler.task} in --pooler-config contradicts --convert {self.convert}.")

    @property
    def task(self) -> PoolingTask | None:
        """The one that they ask for by name."""
        return "embed" if self.convert == "embed" else "classify" if self.convert == "classify" else self.pooler.task


def with_task(spec: ModelSpec, flags: TaskFlags, folder: Path | None) -> ModelSpec:
    """The spec with its `pooling`, unless the model is to generate. A GGUF has no `folder`."""
    task = _choose_task(spec, flags, folder)
    if task == "generate":
        return spec
    if folder and _task_of_architecture(spec) == "generate" and not has_pooling_module(folder):
        folder = None  # any modules are a reranker's that reads its logits
    modules = read_modules(folder) if folder else SentenceModules()
    common = PoolingSpec(
        task=task,
        size=spec.hidden_size,
        method=flags.pooler.method or _usual_method(spec),
        lowercases=modules.lowercases,
        max_tokens=modules.max_tokens and min(modules.max_tokens, spec.max_positions),
        prompt=modules.prompt,
    )
    if task == "classify":
        return replace(spec, pooling=_scoring(common, spec, modules, flags.pooler))
    common = replace(common, is_guess=spec.family.is_encoder and not (flags.pooler.method or modules.method))
    return replace(spec, pooling=_embedding(common, modules, flags.pooler), dense_modules=modules.dense)


def _choose_task(spec: ModelSpec, flags: TaskFlags, folder: Path | None) -> Task:
    own, name = _task_of_architecture(spec), (spec.whole_config.architectures or [f"{spec.model_type} model"])[0]
    if flags.runner == "generate":
        if own != "generate":
            raise StartupError(f"--runner generate needs a model that generates text, and this one is a {name}.")
        return own
    if flags.task == "classify" and own != "classify":
        raise StartupError(f"The task classify needs a ...ForSequenceClassification, with its head, not a {name}.")
    if flags.task:
        return flags.task
    if folder and has_pooling_module(folder):
        return "embed"
    if own in ("embed", "classify"):
        return own
    if flags.runner == "pooling":
        if flags.convert == "none":
            raise StartupError(f"A {name} has to be converted for --runner pooling, which --convert none forbids.")
        return "embed"
    if not own:
        raise StartupError(
            f"Only models that generate text, embed it or score it are supported, and this one is a {name}. "
            "--convert embed serves it as an embedder, without its head."
        )
    if flags.pooler != PoolerConfig():
        raise StartupError(f"--pooler-config is for a pooling model, and a {name} generates. Add --convert embed.")
    return own


def _task_of_architecture(spec: ModelSpec) -> Task | None:
    """None for a head that we don't run, such as one that labels tokens."""
    names = spec.whole_config.architectures or []
    if not spec.family.is_encoder and (not names or any(map(GENERATES_TEXT.search, names))):
        return "generate"
    if any(name.endswith("ForSequenceClassification") for name in names):
        return "classify"
    headless = _letters_of(f"{spec.whole_config.model_type}Model")  # any other ...Model may be a reward model's kind
    return "embed" if not names or headless in map(_letters_of, names) or any(map(PRETRAINS.search, names)) else None


def _letters_of(name: str) -> str:
    return re.sub("[-_]", "", name).lower()


def _usual_method(spec: ModelSpec) -> PoolingMethod:
    return "cls" if spec.family.is_encoder else "last"


def _embedding(common: PoolingSpec, modules: SentenceModules, pooler: PoolerConfig) -> PoolingSpec:
    size = common.size
    for dense in modules.dense:
        if dense.inputs != size:
            raise StartupError(f"The module in {dense.folder} takes {dense.inputs} numbers, but would get {size}.")
        size = dense.outputs
    if pooler.dimensions and pooler.dimensions > size:
        raise StartupError(f"dimensions in --pooler-config is {pooler.dimensions}, but the model has only {size}.")
    if pooler.normalizes is None and pooler.activates is not None:
        raise StartupError("activation in --pooler-config is for scores, and this model embeds. Use normalize.")
    return replace(
        common,
        size=size,
        method=pooler.method or modules.method or common.method,
        normalizes=modules.normalizes if pooler.normalizes is None else pooler.normalizes,
        dimensions=pooler.dimensions or (modules.dimensions and min(modules.dimensions, size)),
    )


def _scoring(common: PoolingSpec, spec: ModelSpec, modules: SentenceModules, pooler: PoolerConfig) -> PoolingSpec:
    config = spec.whole_config
    if config.num_labels != 1:
        raise StartupError(
            f"Only classifiers with one label, which is a score, are supported, and this {config.architectures[0]} "
            f"has {config.num_labels}. --convert embed serves it as an embedder, without its head."
        )
    if pooler.dimensions or (pooler.activates is None and pooler.normalizes is not None):
        raise StartupError("dimensions and normalize in --pooler-config are for embeddings, and this model scores.")
    path = (  # sentence-transformers has kept it in three places, of which the newest goes first
        modules.score_activation
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )
    activation = "Identity" if pooler.activates is False else torch_class(path)
    if activation not in ("Sigmoid", "Identity"):
        raise StartupError(
            f"Scores that go through {path} aren't supported. "
            """For the raw ones, pass --pooler-config '{"use_activation": false}'."""
        )
    return replace(
        common,
        size=1,
        activation="sigmoid" if activation == "Sigmoid" else "identity",
        padding_id=None if spec.family.is_encoder else spec.config.pad_token_id,
    )
