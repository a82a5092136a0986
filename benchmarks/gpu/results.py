"""What the check has found so far. Every change is printed and saved at once, so that a kill loses nothing."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

Figure = float | str
Note = Callable[[str, Figure], None]  # records a figure under its name
Status = Literal["not reached", "unfinished", "ok", "FAILED", "out of time", "skipped: no time"]


@dataclass
class PartResult:
    status: Status = "not reached"
    flags: str = ""  # of the server or the kernels that gave the figures
    seconds: float = 0
    figures: dict[str, Figure] = field(default_factory=dict)
    error: str = ""


@dataclass
class PreviewFailure:
    part: str
    flags: str
    error: str


class Results:
    def __init__(self, file: Path, part_names: list[str], *, is_rehearsal: bool) -> None:
        self.is_rehearsal = is_rehearsal
        self.parts = {name: PartResult() for name in part_names}
        self.preview_failures: list[PreviewFailure] = []
        self._file = file
        file.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    @property
    def all_ok(self) -> bool:
        return not self.preview_failures and all(part.status == "ok" for part in self.parts.values())

    def figure(self, part: str, name: str) -> Figure | None:
        return self.parts[part].figures.get(name) if part in self.parts else None

    def begin(self, part: str, flags: str) -> None:
        """Forgets an earlier attempt, so that all of a part's figures come from the same flags."""
        print(f"\n== {part} {flags}".rstrip(), flush=True)
        self.parts[part] = PartResult("unfinished", flags)
        self._save()

    def note(self, part: str, name: str, figure: Figure) -> None:
        print(f"{name}: {spell(figure)}", flush=True)
        self.parts[part].figures[name] = figure
        self._save()

    def note_preview_failure(self, part: str, error: str) -> None:
        print(f"{error}\n{part} FAILED with previews. Going on without them.", flush=True)
        self.preview_failures.append(PreviewFailure(part, self.parts[part].flags, error))
        self._save()

    def end(self, part: str, status: Status, seconds: float, error: str = "") -> None:
        print(f"{error}\n{part}: {status}, after {seconds:.0f} s".lstrip(), flush=True)
        result = self.parts[part]
        result.status, result.seconds, result.error = status, seconds, error
        self._save()

    def _save(self) -> None:
        contents = {
            "is_rehearsal": self.is_rehearsal,
            "parts": {name: asdict(part) for name, part in self.parts.items()},
            "preview_failures": [asdict(failure) for failure in self.preview_failures],
        }
        draft = self._file.with_name(self._file.name + ".tmp")
        draft.write_text(json.dumps(contents, indent=2) + "\n")
        draft.replace(self._file)


def spell(figure: Figure | None) -> str:
    if not isinstance(figure, int | float):
        return figure or "-"
    return f"{figure:,.0f}" if figure >= 1000 else f"{figure:.4g}"
