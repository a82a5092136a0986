"""What form a request's output must have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.errors import InvalidRequestError

KINDS = {
    "json": (Mapping | str, "a JSON schema, as an object or as text"),
    "regex": (str, "a string"),
    "choice": (list | tuple, "a list of strings"),
    "grammar": (str, "a string"),
}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """Give exactly one of the first four."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    whitespace_pattern: str | None = None  # a regex for what may stand between the parts of JSON
    strict: bool = True  # if not, the keywords of `json` that can't be enforced are passed over, and logged

    def __post_init__(self) -> None:
        given = [name for name in KINDS if getattr(self, name) is not None]
        if len(given) != 1:
            raise _refusal(f"needs exactly one of {', '.join(KINDS)}, but has {' and '.join(given) or 'none'}")
        (name,) = given
        kind, wanted = KINDS[name]
        if not isinstance(getattr(self, name), kind):
            raise _refusal(f"needs {name} to be {wanted}")
        if self.choice is not None and not (self.choice and all(isinstance(text, str) for text in self.choice)):
            raise _refusal("needs choice to be a list of at least one string")
        if self.whitespace_pattern is not None and not (name == "json" and isinstance(self.whitespace_pattern, str)):
            raise _refusal("takes whitespace_pattern only as a string, beside json")
        if not isinstance(self.strict, bool):
            raise _refusal("needs strict to be True or False")


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"structured_outputs {problem}.", "structured_outputs")
