"""Finds a model's files, in a folder or on the Hugging Face hub, and decides which of them hold its weights."""

import json
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from safetensors import safe_open

from headway.errors import StartupError, one_line, starting

SMALL_FILES = (
    *("config.*.json", "generation_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
CODE_FILES = ("*.py", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")  # with the files that the code may read
MAX_PARALLEL_DOWNLOADS = 8
# Mistral's own copy of the weights, under other tensor names; a LoRA; training state; macOS's metadata.
OTHER_TENSORS = ("consolidated*", "adapter*", "optimizer*", ".*")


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


def local_folder(model: str, revision: str | None) -> Path | None:
    """The model's folder, or None for a name that the hub may have."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"--revision is for models on the hub, but {model!r} is a folder.")
        if not (folder / "config.json").is_file():
            raise StartupError(f"The folder {model!r} has no config.json.")
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"The model {model!r} is not a folder.")
    try:
        validate_repo_id(model)
    except ValueError:
        raise StartupError(f"The model {model!r} is not a folder, nor a name like 'owner/model'.") from None
    return None


def check_download_dir(download_dir: str | None) -> None:
    """Refuses a --download-dir that is no folder. One that doesn't exist is made when the first file arrives."""
    if download_dir and os.path.exists(folder := os.path.expanduser(download_dir)) and not os.path.isdir(folder):
        raise StartupError(f"--download-dir {download_dir!r} is not a folder.")


def fetch_config(model: str, revision: str | None, download_dir: str | None = None) -> Path:
    """config.json alone, so that a model that we can't serve is refused before its weights are downloaded."""
    check_download_dir(download_dir)
    if folder := local_folder(model, revision):
        return folder / "config.json"
    try:
        return _download(model, "config.json", revision, download_dir)
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise StartupError(f"Can't store the model {model!r} ({one_line(error)}). See --download-dir.") from error
        if constants.HF_HUB_OFFLINE:
            cache = download_dir or constants.HF_HUB_CACHE
            raise StartupError(
                f"The model {model!r} is not a folder, HF_HUB_OFFLINE is set, and the cache in {cache!r} lacks its "
                f"revision {revision or 'main'!r}."
            ) from error
        raise StartupError(
            f"The model {model!r} is not a folder, and the Hugging Face hub didn't supply it. Check its name and "
            f"revision, the network, and HF_TOKEN for a gated model ({one_line(error.__cause__ or error):.200})."
        ) from error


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
    if (folder := Path(model).expanduser()).is_dir():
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
        with ThreadPoolExecutor(MAX_PARALLEL_DOWNLOADS) as pool:
            # A snapshot's folder is named for its commit. The branch may move while we download.
            list(pool.map(lambda name: _download(model, name, folder.name, download_dir), files))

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


def _list_files(model: str, revision: str | None) -> list[str]:
    info = huggingface_hub.model_info(model, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return [file.rfilename for file in info.siblings or []] or huggingface_hub.list_repo_files(model, revision=revision)


def _download(model: str, name: str, revision: str | None, download_dir: str | None) -> Path:
    cache = os.path.abspath(os.path.expanduser(download_dir)) if download_dir else None
    return Path(huggingface_hub.hf_hub_download(model, name, revision=revision, cache_dir=cache))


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
