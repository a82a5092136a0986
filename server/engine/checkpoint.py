"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from headway.errors import StartupError, one_line, starting

SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
CODE_FILES = ["*.py", "*.txt", "*.model", "*.tiktoken"]  # with the vocabularies that a tokenizer's class may read
SAFETENSORS_FILES = ["model*.safetensors"]
PICKLED_FILES = ["pytorch_model*.bin", "*model*.pt"]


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


def fetch_config(model: str, revision: str | None) -> Path:
    """config.json alone, so that a model that we can't serve is refused before its weights are downloaded."""
    if folder := local_folder(model, revision):
        return folder / "config.json"
    try:
        return Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:
        raise StartupError(
            f"The model {model!r} is not a folder, and the Hugging Face hub didn't supply it. Check its name and "
            f"revision, the network, and HF_TOKEN for a gated model ({one_line(error.__cause__ or error):.200})."
        ) from error


def fetch_files(
    model: str, revision: str | None, *, with_weights: bool, pickled: bool = False, with_code: bool = False
) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    patterns = SMALL_FILES + (CODE_FILES if with_code else [])
    if with_weights:
        patterns += PICKLED_FILES if pickled else SAFETENSORS_FILES
    return Path(
        huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
    )


def read_eos_token_ids(folder: Path, from_config: int | list[int] | None) -> frozenset[int]:
    """Chat models often list their end-of-turn token only in generation_config.json."""
    file = folder / "generation_config.json"
    with starting(f"read {file}"):
        from_generation = json.loads(file.read_bytes()).get("eos_token_id") if file.is_file() else None
    token_ids: set[int] = set()
    for entry in (from_config, from_generation):
        token_ids.update([entry] if isinstance(entry, int) else entry or [])
    return frozenset(token_ids)
