"""Takes the server's settings for the Hugging Face hub to its replicas, whose environment is their node's."""

import os
from dataclasses import dataclass, field
from typing import Self

import huggingface_hub

PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_")
OTHER_NAMES = ("TRANSFORMERS_OFFLINE", "DISABLE_TELEMETRY", "DO_NOT_TRACK")


@dataclass(frozen=True)
class HubSettings:
    """The hub client's variables. They go as a call's argument, because Ray logs and displays a `runtime_env`."""

    variables: dict[str, str] = field(repr=False)

    @classmethod
    def of_this_process(cls) -> Self:
        variables = {name: os.environ[name] for name in os.environ if name.startswith(PREFIXES) or name in OTHER_NAMES}
        if token := huggingface_hub.get_token():  # also the one that `hf auth login` left in a file
            variables["HF_TOKEN"] = token
        return cls(variables)

    def apply(self) -> None:
        """Sets them for the processes that this one starts from now on."""
        os.environ.update({name: value for name, value in self.variables.items() if _suits_this_node(name, value)})


def _suits_this_node(name: str, value: str) -> bool:
    """A node's own setting wins, and a path on the server's machine may be of no use here."""
    is_path = value.startswith(("/", "~", "."))
    return not os.environ.get(name) and (not is_path or os.path.exists(os.path.expanduser(value)))
