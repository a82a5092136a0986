"""Lists and downloads a repository's files on the Hugging Face hub, and finds them in its cache."""

import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from headway.engine.weights.file_names import matching
from headway.errors import StartupError, one_line, starting

MAX_PARALLEL_DOWNLOADS = 8


def check_download_dir(download_dir: str | None) -> None:
    """Refuses a --download-dir that is no folder. One that doesn't exist is made when the first file arrives."""
    if download_dir and os.path.exists(folder := os.path.expanduser(download_dir)) and not os.path.isdir(folder):
        raise StartupError(f"--download-dir {download_dir!r} is not a folder.")


def list_files(model: str, revision: str | None) -> list[str]:
    info = huggingface_hub.model_info(model, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return [file.rfilename for file in info.siblings or []] or huggingface_hub.list_repo_files(model, revision=revision)


def download(model: str, name: str, revision: str | None, download_dir: str | None) -> Path:
    return Path(huggingface_hub.hf_hub_download(model, name, revision=revision, cache_dir=_cache_dir(download_dir)))


def download_all(model: str, names: Iterable[str], commit: str, download_dir: str | None) -> None:
    """By commit, since a branch may move while we download."""
    with ThreadPoolExecutor(MAX_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(lambda name: download(model, name, commit, download_dir), names))


def cached_snapshot(model: str, revision: str | None, download_dir: str | None) -> Path | None:
    """The cache's folder for that revision. The hub's client finds it only by a file whose name is known."""
    cache = Path(_cache_dir(download_dir) or constants.HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model"))
    ref = cache / "refs" / (revision := revision or "main")
    snapshot = cache / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    return snapshot if snapshot.is_dir() else None


def not_supplied(model: str, revision: str | None, download_dir: str | None, error: Exception) -> StartupError:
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


class Snapshot:
    """A repository's folder in the cache. If the hub is out of reach, it has no `names`, and the cache has to do."""

    def __init__(self, repository: str, anchor: str, revision: str | None, download_dir: str | None) -> None:
        """Downloads the file `anchor`, which settles the commit."""
        self._repository, self._download_dir = repository, download_dir
        try:
            validate_repo_id(repository)
            self.folder = download(repository, anchor, revision, download_dir).parent
        except Exception as error:
            raise not_supplied(repository, revision, download_dir, error) from error
        self.names: list[str] = []
        self.hub_error: Exception | None = None
        try:
            self.names = list_files(repository, revision)
        except Exception as error:
            self.hub_error = error

    def download(self, names: Iterable[str]) -> None:
        download_all(self._repository, names, self.folder.name, self._download_dir)  # it is named for its commit


def fetch_folder(place: str, anchor: str, patterns: Collection[str], download_dir: str | None) -> Path:
    """A local folder, or one with the files of that repository's main branch that match. It must have the `anchor`."""
    if (folder := Path(place).expanduser()).exists():
        return folder
    snapshot = Snapshot(place, anchor, None, download_dir)
    with starting(f"download {place!r}"):
        snapshot.download(matching(snapshot.names, patterns))
    return snapshot.folder


def _cache_dir(download_dir: str | None) -> str | None:
    return os.path.abspath(os.path.expanduser(download_dir)) if download_dir else None
