"""Reads the files in which sentence-transformers says how a model pools, and what follows that.

modules.json lists a chain of modules, each with a folder. Classes and settings have had several names over the years.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from headway.engine.pooling import PoolingMethod
from headway.engine.weights.file_names import PICKLES, SAFETENSORS, matching
from headway.errors import StartupError, starting

T = TypeVar("T")

MODULES, MODEL_SETTINGS, TOKENIZER_SETTINGS = (
    "modules.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
)
TRANSFORMER_SETTINGS = tuple(f"sentence_{each}_config.json" for each in ("bert", "roberta", "xlm-roberta"))
MODULE_FOLDERS = "[0-9]*_*"  # as in 1_Pooling, which keeps onnx/ and openvino/ out

MODES: dict[str, PoolingMethod] = {
    "cls": "cls",
    "mean": "mean",
    "lasttoken": "last",
    "max": "max",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weighted_mean",
}
OLD_MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}


class DenseModule(NamedTuple):
    """A linear layer that an embedding goes through. Its weights are in a folder of its own."""

    folder: Path
    inputs: int
    outputs: int
    has_bias: bool
    has_tanh: bool


@dataclass(frozen=True, kw_only=True)
class SentenceModules:
    """What a checkpoint's files say. The defaults are for one that has none."""

    method: PoolingMethod | None = None  # a cross-encoder has none
    dense: tuple[DenseModule, ...] = ()
    normalizes: bool = True
    lowercases: bool = False
    max_tokens: int | None = None
    prompt: str = ""
    dimensions: int | None = None
    score_activation: str | None = None  # the path of a class


class Settings:
    """A JSON file that holds an object. Its errors name the file."""

    def __init__(self, file: Path, *, required: bool = False) -> None:
        self.file = file
        self.values = _read_json(file, dict) if required or file.is_file() else {}

    def get(self, key: str, kind: type[T]) -> T | None:
        if (value := self.values.get(key)) is not None and type(value) is not kind:
            raise StartupError(f"{key} in {self.file} must be of type {kind.__name__}, not {value!r:.100}.")
        return value

    def count(self, key: str) -> int | None:
        if (value := self.get(key, int)) is not None and value < 1:
            raise StartupError(f"{key} in {self.file} must be at least 1, not {value}.")
        return value

    def require(self, key: str, *supported: object) -> None:
        """Refuses any other value. The key may be absent."""
        if (value := self.values.get(key)) not in (None, *supported):
            raise self.unsupported(f"{key} = {value!r:.200}")

    def unsupported(self, what: str) -> StartupError:
        return StartupError(f"Models with {what} aren't supported (in {self.file}).")


def settings_among(names: Collection[str]) -> list[str]:
    """Which of a repository's files `read_modules` needs."""
    patterns = MODULES, MODEL_SETTINGS, TOKENIZER_SETTINGS, *TRANSFORMER_SETTINGS, f"{MODULE_FOLDERS}/config.json"
    return matching(names, patterns) if MODULES in names else []


def weights_among(names: Collection[str], *, pickled: bool) -> list[str]:
    """Which of a repository's files hold the weights of its modules, one for each."""
    forms = (PICKLES, SAFETENSORS) if pickled else (SAFETENSORS,)  # of two files in one folder, the later counts
    files = (name for form in forms for name in matching(names, [f"{MODULE_FOLDERS}/{form.whole}"]))
    return list({PurePosixPath(name).parent: name for name in files}.values()) if MODULES in names else []


def has_pooling_module(folder: Path) -> bool:
    return any(kind.endswith("Pooling") for kind, _ in _chain_in(folder))


def read_modules(folder: Path) -> SentenceModules:
    """Refuses whatever would make sentence-transformers compute something else than we do."""
    if not (chain := _chain_in(folder)):
        return SentenceModules()
    _refuse_other_chains(folder, chain)
    model = Settings(folder / MODEL_SETTINGS)
    model.require("model_type", "SentenceTransformer", "CrossEncoder")
    file = next((folder / name for name in TRANSFORMER_SETTINGS if (folder / name).is_file()), None)
    transformer = Settings(file or folder / TRANSFORMER_SETTINGS[0])
    _refuse_other_inputs(transformer)
    prompt, folders = _default_prompt(model), dict(chain)
    if "Normalize" in folders:
        _refuse_other_features(Settings(folders["Normalize"] / "config.json"))
    return SentenceModules(
        method=_read_method(folders["Pooling"], has_prompt=bool(prompt)) if "Pooling" in folders else None,
        dense=tuple(_read_dense(place) for kind, place in chain if kind == "Dense"),
        normalizes="Normalize" in folders or "Pooling" not in folders,
        lowercases=bool(transformer.get("do_lower_case", bool)),
        max_tokens=_max_tokens(transformer),
        prompt=prompt,
        dimensions=model.count("truncate_dim"),
        score_activation=model.get("activation_fn", str),
    )


def _read_json(file: Path, kind: type[T]) -> T:
    with starting(f"read {file}"):
        value = json.loads(file.read_bytes())  # from bytes, so that a byte order mark is understood
    if not isinstance(value, kind):
        raise StartupError(f"{file} must hold a JSON {'array' if kind is list else 'object'}.")
    return value


def _chain_in(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder. A class that isn't sentence-transformers' own keeps its whole path."""
    if not (file := folder / MODULES).is_file():
        return []
    chain = []
    for entry in _read_json(file, list):
        kind, path = (entry.get(key) if isinstance(entry, dict) else None for key in ("type", "path"))
        if not (isinstance(kind, str) and isinstance(path, str)):
            raise StartupError(f"Each module in {file} must have a type and a path, unlike {entry!r:.200}.")
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise StartupError(f"The path {path!r} in {file} leads out of the model's folder.")
        chain.append((kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder / path))
    return [(kind, place) for kind, place in chain if kind != "Dropout"]  # which acts only in training


def _refuse_other_chains(folder: Path, chain: list[tuple[str, Path]]) -> None:
    kinds = [kind for kind, _ in chain]
    embedder = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
    if kinds not in (["Transformer"], embedder, [*embedder, "Normalize"]):
        raise StartupError(
            f"The modules in {folder / MODULES} aren't supported: {', '.join(kinds):.300}. A Transformer may be "
            "followed by Pooling, then by any Dense modules, and then by Normalize."
        )
    if chain[0][1] != folder:
        raise StartupError(f"The Transformer in {folder / MODULES} must be in the model's folder, not in a subfolder.")


def _refuse_other_inputs(transformer: Settings) -> None:
    transformer.require("transformer_task", "feature-extraction", "sequence-classification")
    transformer.require("module_output_name", "token_embeddings", "scores")
    for key in ("config_args", "config_kwargs", "processing_kwargs"):
        transformer.require(key, {})
    if others := _tokenizer_options(transformer).keys() - {"model_max_length", "padding_side", "trust_remote_code"}:
        raise transformer.unsupported(f"the tokenizer's option {min(others)}")
    if "message" in (transformer.get("modality_config", dict) or {}):
        raise transformer.unsupported('inputs that go through a chat template ("message" in modality_config)')


def _refuse_other_features(module: Settings) -> None:
    for key in ("module_input_name", "module_output_name"):
        module.require(key, "sentence_embedding")


def _tokenizer_options(transformer: Settings) -> dict[str, Any]:
    return transformer.get("tokenizer_args", dict) or transformer.get("processor_kwargs", dict) or {}


def _max_tokens(transformer: Settings) -> int | None:
    """Newer versions keep it with the tokenizer, where a huge number stands for no limit."""
    limit = (
        _tokenizer_options(transformer).get("model_max_length")
        or transformer.count("max_seq_length")
        or Settings(transformer.file.with_name(TOKENIZER_SETTINGS)).values.get("model_max_length")
    )
    return int(limit) if isinstance(limit, int | float) and 1 <= limit < 2**31 else None


def _default_prompt(model: Settings) -> str:
    if (name := model.get("default_prompt_name", str)) is None:
        return ""
    prompts = model.get("prompts", dict) or {}
    if name not in prompts or not isinstance(prompt := prompts[name] or "", str):
        raise StartupError(f"default_prompt_name in {model.file} is {name!r}, but its prompts have no such text.")
    return prompt


def _read_method(folder: Path, *, has_prompt: bool) -> PoolingMethod:
    pooling = Settings(folder / "config.json", required=True)
    if has_prompt and pooling.get("include_prompt", bool) is False:
        raise pooling.unsupported("a default prompt whose tokens aren't pooled (include_prompt)")
    switched_on = [mode for key, mode in OLD_MODE_SWITCHES.items() if pooling.get(key, bool)]
    written = pooling.values.get("pooling_mode") or switched_on or "mean"
    mode = written[0] if isinstance(written, list) and len(written) == 1 else written
    if not isinstance(mode, str) or mode not in MODES:
        raise StartupError(f"{pooling.file} must name one pooling mode of {', '.join(MODES)}, not {mode!r:.200}.")
    return MODES[mode]


def _read_dense(folder: Path) -> DenseModule:
    dense = Settings(folder / "config.json", required=True)
    _refuse_other_features(dense)
    dense.require("use_residual", False)
    activation = dense.get("activation_function", str) or "torch.nn.Tanh"
    if torch_class(activation) not in ("Tanh", "Identity"):
        raise dense.unsupported(f"activation_function = {activation!r}")
    inputs, outputs = dense.count("in_features"), dense.count("out_features")
    if not (inputs and outputs):
        raise StartupError(f"{dense.file} must give in_features and out_features.")
    return DenseModule(folder, inputs, outputs, dense.get("bias", bool) is not False, torch_class(activation) == "Tanh")


def torch_class(path: str) -> str | None:
    """The name of one of torch's classes, which have several paths, or None for any other."""
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else None
