"""The file of requests."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from headway.batch.errors import BatchError, file_access
from headway.batch.lines import Defaults, InputLine, LineParser


class InputFile:
    """Bodies wait in a temporary file. So they take no memory and can go in any order, even if they came by pipe."""

    def __init__(self, bodies: IO[bytes]) -> None:
        self.lines: list[InputLine] = []
        self._bodies = bodies
        self._offsets: dict[int, int] = {}

    def add(self, line: InputLine, body: bytes) -> None:
        self.lines.append(line)
        self._offsets[line.number] = self._bodies.tell()
        self._bodies.write(body + b"\n")

    def body_of(self, line: InputLine) -> bytes:
        self._bodies.seek(self._offsets[line.number])
        return self._bodies.readline()


@contextmanager
def read_input(path: Path, defaults: Defaults) -> Iterator[InputFile]:
    with file_access(f"keep the requests in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as bodies:
        parser, input_file = LineParser(defaults), InputFile(bodies)
        for number, text in _numbered_lines(path):
            input_file.add(*parser.parse(number, text))
        yield input_file


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with file_access(f"read {path}"), path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4))
        try:
            # Bytes that aren't UTF-8 are kept, so that they spoil only their own line.
            for number, text in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), start=1):
                if text := text.lstrip("\ufeff").rstrip():  # files that were joined have a BOM each
                    yield number, text
        except UnicodeError:
            raise BatchError(f"{path} begins as {encoding.upper()}, but isn't. Save it as UTF-8.") from None
