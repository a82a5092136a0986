"""The LoRA adapters that requests can name."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from headway.engine.config import LORA_NAME_RULE, EngineConfig
from headway.engine.weights import hub
from headway.engine.weights.peft import CONFIG_FILE, WEIGHTS_FILE, AdapterError, LoraWeights, Shape, read_adapter
from headway.errors import InvalidRequestError, StartupError

MAX_ADAPTERS = 1024


class Lora(NamedTuple):
    """A loaded adapter. A request keeps its own, even if the name is then unloaded or given to another."""

    name: str
    path: str
    weights: LoraWeights


class LoraRegistry:
    """Reads adapters and keeps them by name. It starts with those of --lora-modules, or raises `StartupError`."""

    def __init__(self, config: EngineConfig, targets: Mapping[str, Shape]) -> None:
        self._config = config
        self._targets = targets
        self._by_name: dict[str, Lora] = {}
        try:
            for name, path in config.lora_modules.items():
                folder = hub.fetch_folder(path, CONFIG_FILE, [WEIGHTS_FILE], config.download_dir)
                self.add(self.read(name, path, folder), replace=False)
        except (InvalidRequestError, StartupError) as error:
            raise StartupError(f"--lora-modules: {error}") from error

    def __iter__(self) -> Iterator[Lora]:
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> Lora | None:
        return self._by_name.get(name)

    def find(self, name: str | None) -> Lora | None:
        """Raises `InvalidRequestError` for a name that isn't loaded. None stands for the base model."""
        if name is not None and not (isinstance(name, str) and name in self._by_name):
            raise InvalidRequestError(f"No LoRA adapter is loaded as {name!r:.200}.", "lora_name", "model_not_found")
        return None if name is None else self._by_name[name]

    def read(self, name: str, path: str, folder: Path) -> Lora:
        """Reads an adapter without adding it, so any thread may call it. `path` is its folder as the user wrote it."""
        if not self._config.enable_lora:
            raise InvalidRequestError("LoRA adapters need --enable-lora.", "lora_name")
        if not self._config.allows_lora_name(name):
            raise InvalidRequestError(f"An adapter's name must have {LORA_NAME_RULE}.", "lora_name")
        try:
            return Lora(name, path, read_adapter(folder, self._targets, self._config.max_lora_rank))
        except AdapterError as error:
            raise InvalidRequestError(f"The adapter in {path!r:.200} can't be used: {error}.", "lora_path") from error

    def add(self, lora: Lora, *, replace: bool) -> Lora | None:
        """Returns the one that it replaces."""
        if (old := self.get(lora.name)) and not replace:
            message = f"An adapter is loaded as {lora.name!r} already. Unload it first, or set load_inplace."
            raise InvalidRequestError(message, "lora_name")
        if not old and len(self._by_name) >= MAX_ADAPTERS:
            raise InvalidRequestError(f"At most {MAX_ADAPTERS} adapters may be loaded. Unload one.", "lora_name")
        self._by_name[lora.name] = lora
        return old

    def remove(self, name: str) -> Lora:
        self.find(name or "")
        return self._by_name.pop(name)


def check_lora_modules(config: EngineConfig) -> None:
    """Refuses a bad local adapter before the model loads. Only then will it show whether the shapes fit."""
    for path in config.lora_modules.values():
        if (folder := Path(path).expanduser()).exists() or path.startswith(("/", ".", "~")):
            try:
                read_adapter(folder, None, config.max_lora_rank)
            except AdapterError as error:
                raise StartupError(f"--lora-modules: The adapter in {path!r} can't be used: {error}.") from error
