"""Finds a model's files, in a folder or on the Hugging Face hub, and decides which of them hold its weights.

A model is a folder with a config.json, or else a GGUF file, which stands for both the folder and its config.
"""

import json
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from safetensors import safe_open

from headway.engine.weights.gguf_names import SUFFIX, choose_model, is_gguf, models_among, shards_of
from headway.errors import StartupError, one_line, starting

SMALL_FILES = (
    *("config.*.json", "generation_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
CODE_FILES = ("*.py", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")  # with the files that the code may read
MAX_PARALLEL_DOWNLOADS = 8
# Mistral's own copy of the weights, under other tensor names; a LoRA; training state; macOS's metadata.
OTHER_TENSORS = ("consolidated*", "adapter*", "optimizer*", ".*")
NOT_GGUF = ("safetensors", "pt")  # of the values of --load-format


@dataclass(frozen=True)
class FileFormat:
    """How a format's files are named. The first of the three ways that a checkpoint has counts."""

    whole: str
    index_pattern: str
    shard_pattern: str
    advice: str  # for a checkpoint that has none

    def is_complete_in(self, folder: Path) -> bool:
        shards = choose_shards(_names_in(folder), self, folder)
        return bool(shards) and all((folder / name).is_file() for name in shards)


SAFETENSORS = FileFormat(
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
    "The model has no model.safetensors, nor shards of it. Pickled weights (pytorch_model.bin) need --load-format pt. "
    "Mistral's consolidated weights and adapters aren't supported.",
)
PICKLES = FileFormat(
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*model*.pt",
    "The model has no pytorch_model.bin or model.pt, which --load-format pt reads.",
)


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


def check_download_dir(download_dir: str | None) -> None:
    """Refuses a --download-dir that is no folder. One that doesn't exist is made when the first file arrives."""
    if download_dir and os.path.exists(folder := os.path.expanduser(download_dir)) and not os.path.isdir(folder):
        raise StartupError(f"--download-dir {download_dir!r} is not a folder.")


def fetch_gguf(model: str, revision: str | None, download_dir: str | None, load_format: str) -> Path | None:
    """The model's first file if it is a GGUF, and otherwise None. All its files are fetched."""
    check_download_dir(download_dir)
    if path := find_local(model, revision, load_format):
        return None if path.is_dir() else path
    repository, tag = split_tag(model)
    snapshot, is_asked_for = _cached_snapshot(repository, revision, download_dir), tag or load_format == "gguf"
    if not is_asked_for and (load_format in NOT_GGUF or (snapshot and SAFETENSORS.is_complete_in(snapshot))):
        return None
    try:
        names = _list_files(repository, revision)
    except Exception as error:
        if snapshot:
            return _cached_gguf(snapshot, model, load_format, error)
        if is_asked_for:
            raise _not_supplied(model, revision, download_dir, error) from error
        return None
    if not (name := _choose_gguf(names, model, load_format)):
        return None
    shards = shards_of(name)
    if missing := [each for each in shards if each not in names]:
        raise StartupError(f"The model {model!r} is split into {len(shards)} files, and the hub lacks {missing[0]}.")
    try:
        first = _download(repository, name, revision, download_dir)
        _download_all(repository, shards[1:], first.parents[name.count("/")].name, download_dir)
    except Exception as error:
        raise _not_supplied(model, revision, download_dir, error) from error
    return first


def fetch_config(model: str, revision: str | None, download_dir: str | None = None, load_format: str = "auto") -> Path:
    """config.json alone, so that a model that we can't serve is refused before its weights are downloaded."""
    check_download_dir(download_dir)
    if path := find_local(model, revision, load_format):
        return config_file_of(path)
    try:
        return _download(model, "config.json", revision, download_dir)
    except Exception as error:
        raise _not_supplied(model, revision, download_dir, error) from error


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
    folder = fetch_config(model, revision, download_dir).parent
    form = PICKLES if pickled else SAFETENSORS
    try:
        names = _list_files(model, revision)
    except Exception as error:
        if with_weights and not (SAFETENSORS.is_complete_in(folder) or PICKLES.is_complete_in(folder)):
            raise StartupError(
                f"The cache in {str(folder)!r} lacks weights of the model {model!r}, and the Hugging Face hub didn't "
                f"supply them ({one_line(error):.200})."
            ) from error
        return folder

    def download(files: Iterable[str]) -> None:
        _download_all(model, files, folder.name, download_dir)  # a snapshot's folder is named for its commit

    download(matching(names, SMALL_FILES + CODE_FILES * with_code))
    if with_weights:  # last, so that a cache that has the weights has everything
        if index := choose_index(names, form):
            download([index])
        download(choose_shards(names, form, folder))
    return folder


def read_eos_token_ids(folder: Path, from_config: int | list[int] | None) -> frozenset[int]:
    """Chat models often list their end-of-turn token only in generation_config.json."""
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
    has_safetensors = "config.json" in names and _of_the_model(names, SAFETENSORS.shard_pattern)
    if tag or load_format == "gguf" or (models and not has_safetensors and load_format not in NOT_GGUF):
        return choose_model(models, tag, place)
    return None


def _cached_gguf(snapshot: Path, model: str, load_format: str, hub_error: Exception) -> Path | None:
    try:
        name = _choose_gguf(_names_with_ggufs_in(snapshot), model, load_format)
    except StartupError as error:
        raise StartupError(f"The hub didn't answer ({one_line(hub_error):.200}). In the cache, {error}") from hub_error
    return snapshot / name if name else None


def _not_supplied(model: str, revision: str | None, download_dir: str | None, error: Exception) -> StartupError:
    if isinstance(error, OSError) and error.filename:
        return StartupError(f"Can't store the model {model!r} ({one_line(error)}). See --download-dir.")
    if constants.HF_HUB_OFFLINE:
        cache = download_dir or constants.HF_HUB_CACHE
        return StartupError(
            f"The model {model!r} is not a folder, HF_HUB_OFFLINE is set, and the cache in {cache!r} lacks its "
            f"revision {revision or 'main'!r}."
        )
    return StartupError(
        f"The model {model!r} is not a folder, and the Hugging Face hub didn't supply it. Check its name and "
        f"revision, the network, and HF_TOKEN for a gated model ({one_line(error.__cause__ or error):.200})."
    )


def _cached_snapshot(model: str, revision: str | None, download_dir: str | None) -> Path | None:
    """The cache's folder for that revision. The hub's client finds it only by a file whose name is known."""
    cache = Path(_cache_dir(download_dir) or constants.HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model"))
    ref = cache / "refs" / (revision := revision or "main")
    snapshot = cache / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    return snapshot if snapshot.is_dir() else None


def _list_files(model: str, revision: str | None) -> list[str]:
    info = huggingface_hub.model_info(model, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return [file.rfilename for file in info.siblings or []] or huggingface_hub.list_repo_files(model, revision=revision)


def _download(model: str, name: str, revision: str | None, download_dir: str | None) -> Path:
    return Path(huggingface_hub.hf_hub_download(model, name, revision=revision, cache_dir=_cache_dir(download_dir)))


def _download_all(model: str, names: Iterable[str], commit: str, download_dir: str | None) -> None:
    """By commit, since a branch may move while we download."""
    with ThreadPoolExecutor(MAX_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(lambda name: _download(model, name, commit, download_dir), names))


def _cache_dir(download_dir: str | None) -> str | None:
    return os.path.abspath(os.path.expanduser(download_dir)) if download_dir else None


def find_shards(folder: Path, *, pickled: bool) -> list[Path]:
    """The files to read, each of which exists."""
    form, names = PICKLES if pickled else SAFETENSORS, _names_in(folder)
    if not (files := [folder / name for name in choose_shards(names, form, folder)]):
        raise StartupError(form.advice)
    if missing := [file for file in files if not file.is_file()]:
        raise StartupError(f"The checkpoint lacks the file {missing[0]}.")
    if len(files) > 1 and not pickled and not choose_index(names, form):
        _refuse_overlaps(files)
    return files


def choose_index(names: Collection[str], form: FileFormat) -> str | None:
    """The file that lists the shards, among the names of a checkpoint's files."""
    if form.whole in names:
        return None
    if (usual := f"{form.whole}.index.json") in names:
        return usual
    indexes = _of_the_model(names, form.index_pattern)
    if len(indexes) > 1:
        raise StartupError(f"The model has both {indexes[0]} and {indexes[1]}. Name the right one {usual}.")
    return indexes[0] if indexes else None


def choose_shards(names: Collection[str], form: FileFormat, folder: Path) -> list[str]:
    """The names of the files that hold the weights. If there is an index, it has to be in `folder`."""
    if form.whole in names:
        return [form.whole]
    if not (index := choose_index(names, form)):
        return _of_the_model(names, form.shard_pattern)
    with starting(f"read {folder / index}"):
        return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """A pattern's * doesn't reach into subfolders, where other copies of a model lie."""
    return sorted(name for name in names if any(PurePosixPath("/", name).match(f"/{each}") for each in patterns))


def _of_the_model(names: Iterable[str], pattern: str) -> list[str]:
    found = matching(names, [pattern])
    return [name for name in found if not matching([name], OTHER_TENSORS)]


def _names_in(folder: Path) -> list[str]:
    return [file.name for file in folder.iterdir() if file.is_file()]


def _names_with_ggufs_in(folder: Path) -> list[str]:
    """Also the GGUF files in its subfolders, where publishers put the types that are split."""
    below = (file for depth in ("*/*", "*/*/*") for file in folder.glob(depth + SUFFIX))
    return _names_in(folder) + [file.relative_to(folder).as_posix() for file in below if file.is_file()]


def _refuse_overlaps(files: Iterable[Path]) -> None:
    """Refuses two copies of a tensor. Without an index, nothing says which is the model's."""
    places: dict[str, Path] = {}
    for file in files:
        with starting(f"read {file}"), safe_open(file, "numpy") as shard:
            for name in shard.keys():  # noqa: SIM118 (not a mapping)
                if places.setdefault(name, file) != file:
                    raise StartupError(
                        f"Both {places[name].name} and {file.name} hold the tensor {name}. "
                        "Remove one, or list the model's shards in model.safetensors.index.json."
                    )
