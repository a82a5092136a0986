"""Reads a batch file's lines, in whichever encoding and with whichever line endings it was saved."""

import io
import json
import math
from collections.abc import Iterator

from headway.batch.lines import MAX_LINE_CHARACTERS
from headway.errors import BatchError


def numbered_lines(
    file: io.BufferedReader | io.BufferedRandom, name: str, max_lines: float = math.inf
) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank. One that is too long is cut off, just beyond the limit."""
    encoding = json.detect_encoding(file.peek(4))
    # Bytes that aren't UTF-8 are kept, so that they spoil only their own line.
    text_file = io.TextIOWrapper(file, encoding, "surrogateescape")
    try:
        for number, text in enumerate(_bounded_lines(text_file), start=1):
            if number > max_lines:
                raise BatchError(f"{name} has more than {max_lines:,} lines. Split it.")
            if len(text) > MAX_LINE_CHARACTERS or (text := text.lstrip("\ufeff").rstrip()):
                yield number, text
    except UnicodeError:
        raise BatchError(f"{name} begins as {encoding.upper()}, but isn't. Save it as UTF-8.") from None
    finally:
        if not file.closed:
            text_file.detach()  # else it would close the caller's file


def _bounded_lines(file: io.TextIOWrapper) -> Iterator[str]:
    while piece := file.readline(MAX_LINE_CHARACTERS + 1):
        yield piece
        while piece and not piece.endswith("\n"):
            piece = file.readline(io.DEFAULT_BUFFER_SIZE)
