"""Tells from their names which GGUF files hold a model, in which type, and in how many shards."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from headway.errors import StartupError

MAGIC, SUFFIX = b"GGUF", ".gguf"
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
TYPE = re.compile(
    r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|[KSML]|NL|XL|XX?S))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z\d])"
)


def is_gguf(path: Path) -> bool:
    """Whether it is a GGUF file, or is named like one. Ollama's have no suffix."""
    if not path.is_file():
        return False
    if path.suffix.lower() == SUFFIX:
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def shards_of(name: str) -> list[str]:
    """The names of all the files of a model, from the name of any one."""
    if not (match := SHARD.search(name)) or not (count := int(match[2])):
        return [name]
    return [SHARD.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model. Of one that is there both whole and split, it is the whole one."""
    firsts = {shards_of(name)[0] for name in names if _holds_a_model(name)}
    return sorted(name for name in firsts if not (SHARD.search(name) and SHARD.sub("", name) in firsts))


def choose_model(models: list[str], tag: str | None, place: str) -> str:
    """The one that `tag` names, by its type or its file. `place` is their folder or repository."""
    if not models:
        raise StartupError(f"{place!r} has no GGUF file that holds a model.")
    fitting = _with_tag(models, tag.upper()) if tag else models
    if len(fitting) == 1:
        return fitting[0]
    offered = fitting or models
    types = [_type_of(name) for name in offered]
    tags = [kind if kind and types.count(kind) == 1 else name for kind, name in zip(types, offered, strict=True)]
    problem = "has several GGUF models" if fitting else "has no GGUF model"
    raise StartupError(
        f"{place!r} {problem}{f' of type {tag}' if tag else ''}. Choose one, as in '{place}:{tags[0]}', "
        f"from: {', '.join(tags)}."
    )


def _with_tag(models: list[str], tag: str) -> list[str]:
    files = {SHARD.sub("", tag), SHARD.sub("", tag) + SUFFIX.upper()}
    wholes = {name: PurePosixPath(SHARD.sub("", name).upper()) for name in models}
    return (
        [name for name in models if str(wholes[name]) in files]
        or [name for name in models if _type_of(name) == tag]
        or [name for name in models if _type_of(name) == f"UD-{tag}" or wholes[name].name in files]  # Unsloth's prefix
    )


def _type_of(name: str) -> str | None:
    found: list[str] = TYPE.findall(name.upper())
    return found[-1] if found else None


def _holds_a_model(name: str) -> bool:
    """Beside models lie projectors for images, MTP heads, the quantiser's statistics, and macOS's metadata."""
    own = PurePosixPath(name).name.lower()
    is_other = own.startswith((".", "mtp-")) or "mmproj" in own or ("imatrix" in own and not _type_of(name))
    return own.endswith(SUFFIX) and not is_other
