"""Finds a model, in a folder or on the Hugging Face hub, and fetches its files.

A model is a folder with a config.json, or else a GGUF file, which stands for both the folder and its config.
"""

import json
import os
from collections.abc import Collection
from pathlib import Path

from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from headway.engine.weights import hub, sentence_modules
from headway.engine.weights.file_names import (
    PICKLES,
    SAFETENSORS,
    choose_index,
    choose_shards,
    matching,
    names_in,
    of_the_model,
)
from headway.engine.weights.gguf_names import SUFFIX, choose_model, is_gguf, models_among, shards_of
from headway.errors import StartupError, one_line, starting

SMALL_FILES = (
    *("config.*.json", "generation_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "merges.txt", "vocab.txt", "sentencepiece.bpe.model"),
    *("preprocessor_config.json", "processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
CODE_FILES = ("*.py", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")  # with the files that the code may read
NOT_GGUF = ("safetensors", "pt")  # of the values of --load-format


def find_local(model: str, revision: str | None, load_format: str = "auto") -> Path | None:
    """The model's folder or its first GGUF file, or None for a name that the hub may have."""
    place, tag = split_tag(model)
    path = Path(place).expanduser()
    is_file = is_gguf(path) and not tag
    if (is_file or tag) and load_format in NOT_GGUF:
        raise StartupError(f"The model {model!r} is a GGUF, which --load-format {load_format} doesn't read.")
    if not (is_file or path.is_dir()):
        _check_hub_name(model)
        return None
    if revision:
        raise StartupError(
            f"--revision is for models on the hub, but {place!r} is a {'file' if is_file else 'folder'}."
        )
    if is_file:
        return path.with_name(shards_of(path.name)[0])
    if name := _choose_gguf(_names_with_ggufs_in(path), model, load_format):
        return path / name
    if not (path / "config.json").is_file():
        raise StartupError(f"The folder {model!r} has no config.json, and no GGUF model.")
    return path


def split_tag(model: str) -> tuple[str, str | None]:
    """A repository or a folder, and what names one of its GGUF models, as in 'owner/model:Q4_K_M'."""
    place, _, tag = model.rpartition(":")
    return (place, tag) if place and tag and not os.path.exists(os.path.expanduser(model)) else (model, None)


def config_file_of(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def fetch_gguf(model: str, revision: str | None, download_dir: str | None, load_format: str) -> Path | None:
    """The model's first file if it is a GGUF, and otherwise None. All its files are fetched."""
    hub.check_download_dir(download_dir)
    if path := find_local(model, revision, load_format):
        return None if path.is_dir() else path
    repository, tag = split_tag(model)
    snapshot, is_asked_for = hub.cached_snapshot(repository, revision, download_dir), tag or load_format == "gguf"
    if not is_asked_for and (load_format in NOT_GGUF or (snapshot and SAFETENSORS.is_complete_in(snapshot))):
        return None
    try:
        names = hub.list_files(repository, revision)
    except Exception as error:
        if snapshot:
            return _cached_gguf(snapshot, model, load_format, error)
        if is_asked_for:
            raise hub.not_supplied(model, revision, download_dir, error) from error
        return None
    if not (name := _choose_gguf(names, model, load_format)):
        return None
    shards = shards_of(name)
    if missing := [each for each in shards if each not in names]:
        raise StartupError(f"The model {model!r} is split into {len(shards)} files, and the hub lacks {missing[0]}.")
    try:
        first = hub.download(repository, name, revision, download_dir)
        hub.download_all(repository, shards[1:], first.parents[name.count("/")].name, download_dir)
    except Exception as error:
        raise hub.not_supplied(model, revision, download_dir, error) from error
    return first


def locate(
    model: str, revision: str | None, download_dir: str | None, load_format: str
) -> tuple[str, str | None, str | None]:
    """The first arguments for `fetch_config` and `fetch_files`. A GGUF is fetched now, since it holds its config."""
    file = fetch_gguf(model, revision, download_dir, load_format)
    return (str(file), None, None) if file else (model, revision, download_dir)


def fetch_config(model: str, revision: str | None, download_dir: str | None = None, load_format: str = "auto") -> Path:
    """config.json, so that a model that we can't serve is refused before its weights are downloaded.

    Only sentence-transformers' settings come with it, since they say what kind of model it is.
    """
    hub.check_download_dir(download_dir)
    if path := find_local(model, revision, load_format):
        return config_file_of(path)
    snapshot = hub.Snapshot(model, "config.json", revision, download_dir)
    try:
        snapshot.download(sentence_modules.settings_among(snapshot.names))
    except Exception as error:
        raise hub.not_supplied(model, revision, download_dir, error) from error
    return snapshot.folder / "config.json"


def fetch_files(
    model: str,
    revision: str | None,
    download_dir: str | None = None,
    *,
    with_weights: bool,
    pickled: bool = False,
    with_code: bool = False,
) -> Path:
    """The folder that holds the model. If the hub is out of reach, that is whatever the cache has of it.

    Not `snapshot_download`: offline, it refuses a cache that lacks any file that matches, needed or not. It also lists
    files by a route that some mirrors don't have.
    """
    if (folder := Path(model).expanduser()).exists():
        return folder
    _check_hub_name(model)
    snapshot, form = hub.Snapshot(model, "config.json", revision, download_dir), PICKLES if pickled else SAFETENSORS
    folder, names, error = snapshot.folder, snapshot.names, snapshot.hub_error
    if error and with_weights and not (SAFETENSORS.is_complete_in(folder) or PICKLES.is_complete_in(folder)):
        raise StartupError(
            f"The cache in {str(folder)!r} lacks weights of the model {model!r}, and the Hugging Face hub didn't "
            f"supply them ({one_line(error):.200})."
        ) from error
    snapshot.download(matching(names, SMALL_FILES + CODE_FILES * with_code))
    if with_weights:  # last, so that a cache that has the weights has everything
        snapshot.download(sentence_modules.weights_among(names, pickled=pickled))
        if index := choose_index(names, form):
            snapshot.download([index])
        snapshot.download(choose_shards(names, form, folder))
    return folder


def fetch_tokenizer(place: str, download_dir: str | None, *, with_code: bool) -> Path:
    return hub.fetch_folder(place, "tokenizer_config.json", SMALL_FILES + CODE_FILES * with_code, download_dir)


def read_eos_token_ids(folder: Path, from_config: int | list[int] | None) -> frozenset[int]:
    """Chat models often list their end-of-turn token only in generation_config.json, which a GGUF lacks."""
    file = folder / "generation_config.json"
    with starting(f"read {file}"):
        from_generation = json.loads(file.read_bytes()).get("eos_token_id") if file.is_file() else None
    token_ids: set[int] = set()
    for entry in (from_config, from_generation):
        token_ids.update([entry] if isinstance(entry, int) else entry or [])
    return frozenset(token_ids)


def _check_hub_name(model: str) -> None:
    place, tag = split_tag(model)
    if not tag and model.lower().endswith(SUFFIX):
        raise StartupError(f"There is no file {model!r}. A GGUF on the hub is named like 'owner/model:Q4_K_M'.")
    if os.path.exists(place) or place.startswith(("/", ".", "~")):
        raise StartupError(f"The model {model!r} is not a folder, nor a GGUF file.")
    try:
        validate_repo_id(place)
    except ValueError:
        raise StartupError(f"The model {model!r} is not a folder, nor a name like 'owner/model'.") from None


def _choose_gguf(names: Collection[str], model: str, load_format: str) -> str | None:
    """The first file of the GGUF model to serve. Unless one is asked for, safetensors go first."""
    (place, tag), models = split_tag(model), models_among(names)
    has_safetensors = "config.json" in names and of_the_model(names, SAFETENSORS.shard_pattern)
    if tag or load_format == "gguf" or (models and not has_safetensors and load_format not in NOT_GGUF):
        return choose_model(models, tag, place)
    return None


def _cached_gguf(snapshot: Path, model: str, load_format: str, hub_error: Exception) -> Path | None:
    try:
        name = _choose_gguf(_names_with_ggufs_in(snapshot), model, load_format)
    except StartupError as error:
        raise StartupError(f"The hub didn't answer ({one_line(hub_error):.200}). In the cache, {error}") from hub_error
    return snapshot / name if name else None


def _names_with_ggufs_in(folder: Path) -> list[str]:
    """Also the GGUF files in its subfolders, where publishers put the types that are split."""
    below = (file for depth in ("*/*", "*/*/*") for file in folder.glob(depth + SUFFIX))
    return names_in(folder) + [file.relative_to(folder).as_posix() for file in below if file.is_file()]
