"""Decides by their names which of a checkpoint's files hold its weights."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safetensors import safe_open

from headway.errors import StartupError, starting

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
        shards = choose_shards(names_in(folder), self, folder)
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


def find_shards(folder: Path, *, pickled: bool) -> list[Path]:
    """The files to read, each of which exists."""
    form, names = PICKLES if pickled else SAFETENSORS, names_in(folder)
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
    indexes = of_the_model(names, form.index_pattern)
    if len(indexes) > 1:
        raise StartupError(f"The model has both {indexes[0]} and {indexes[1]}. Name the right one {usual}.")
    return indexes[0] if indexes else None


def choose_shards(names: Collection[str], form: FileFormat, folder: Path) -> list[str]:
    """The names of the files that hold the weights. If there is an index, it has to be in `folder`."""
    if form.whole in names:
        return [form.whole]
    if not (index := choose_index(names, form)):
        return of_the_model(names, form.shard_pattern)
    with starting(f"read {folder / index}"):
        return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """A pattern's * doesn't reach into subfolders, where other copies of a model lie."""
    return sorted(name for name in names if any(PurePosixPath("/", name).match(f"/{each}") for each in patterns))


def of_the_model(names: Iterable[str], pattern: str) -> list[str]:
    found = matching(names, [pattern])
    return [name for name in found if not matching([name], OTHER_TENSORS)]


def names_in(folder: Path) -> list[str]:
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
