"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from headway.engine.weights.weight_files import PICKLES, SAFETENSORS, choose_index, choose_shards, matching
from headway.errors import StartupError, one_line, starting

SMALL_FILES = (
    *("config.*.json", "generation_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
CODE_FILES = ("*.py", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")  # with the files that the code may read
MAX_PARALLEL_DOWNLOADS = 8


def local_folder(model: str, revision: str | None) -> Path | None:
    """None for a name that the hub may have."""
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
    """One that doesn't exist yet is made when the first file arrives."""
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
