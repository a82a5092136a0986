"""Parses JSON within limits, and without keeping the GIL from the event loop for long."""

import contextlib
import itertools
import json
from array import array
from collections.abc import Iterator
from typing import Any

import msgspec

from headway.errors import InvalidRequestError

DEEPEST = 256
MAX_VALUES = 5_000_000  # about as many token ids as fit a body
MAX_STRINGS_AND_CONTAINERS = 2**19  # each costs many times what a number does
SLICE_BYTES = 2**18  # a few milliseconds of work, whatever they hold

DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def read_json(raw: bytes) -> Any:
    """Takes what `json.loads` takes, such as NaN and half a surrogate pair. A large body belongs on a thread."""
    try:
        if (encoding := json.detect_encoding(raw)) != "utf-8":
            raw = raw.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
        if _checked_size_without_strings(raw) <= SLICE_BYTES:
            with contextlib.suppress(msgspec.DecodeError, ValueError):  # it is far quicker on long text, but stricter
                return msgspec.json.decode(raw)
        # The GIL changes hands only in Python code, which is what these hooks are for.
        return json.loads(raw, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))
    except InvalidRequestError:
        raise
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"The body is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos}."
        ) from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None


def _checked_size_without_strings(raw: bytes) -> int:
    size = depth = commas = containers = 0
    for structure, strings in _without_strings(raw):
        steps = structure.translate(DEPTH_STEPS, NOT_BRACKETS)
        depths = list(itertools.accumulate(array("b", steps), initial=depth))
        size, depth = size + len(structure), depths[-1]
        commas += structure.count(b",")
        containers += steps.count(1)
        if max(depths) > DEEPEST:
            raise InvalidRequestError(f"The body's JSON is nested too deeply: the limit is {DEEPEST} levels.")
        if commas >= MAX_VALUES:
            raise InvalidRequestError(f"The body's JSON may have at most {MAX_VALUES} values.")
        if strings + containers > MAX_STRINGS_AND_CONTAINERS:
            raise InvalidRequestError(
                f"The body's JSON may have at most {MAX_STRINGS_AND_CONTAINERS} strings, keys, lists and objects."
            )
    return size


def _without_strings(raw: bytes) -> Iterator[tuple[bytes, int]]:
    """What each slice has outside strings, and the number of strings so far."""
    quotes, open_escape = 0, b""
    for start in range(0, len(raw), SLICE_BYTES):
        piece = open_escape + raw[start : start + SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        outside = runs[quotes % 2 :: 2]
        quotes += len(runs) - 1
        yield b"".join(outside), quotes // 2
