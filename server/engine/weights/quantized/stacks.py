"""Presents quantised experts that are stacked in one tensor as if they had been stored one by one.

A stack `experts.down_proj` becomes the layers `experts.0.down_proj`, `experts.1.down_proj` and so on, which every
reader knows. Nothing is read for that, and later only one expert's bytes at a time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from headway.engine.weights.shards import PLAIN_DTYPES, Header, Shard
from headway.errors import StartupError

# Tools join a part's name to the projection's with a dot or an underscore, and some leave out "weight".
STACKED = re.compile(r"(?P<stack>.+\.experts\.(?:gate_up|down)_proj)(?:[._]weight)?(?P<suffix>[._]\w+)?")


class StackLayout(Enum):
    """How an expert's share of a stack is arranged."""

    WHOLE = auto()  # like a layer of its own
    TRANSPOSED = auto()  # the same, with a row for each input
    HALVES = auto()  # gate_up_proj is two layers that were quantised apart, and each of its parts has the gate's first


@dataclass(frozen=True)
class StoredPart:
    """One of a layer's tensors: a whole tensor of a file, or one of its equal pieces."""

    shard: Shard
    name: str
    header: Header
    piece: int = 0
    pieces: int = 1
    is_transposed: bool = False  # in the file

    def copy(self) -> Tensor:
        flat, shape = self.shard.copy(self.name, self.piece, self.pieces), self.header.shape
        return flat.view(shape[::-1]).T.contiguous() if self.is_transposed else flat.view(shape)


Parts = dict[str, StoredPart]  # by the last part of their names, such as "weight_scale"


def claim_stacks(
    tensors: dict[str, Shard], layout_of: Callable[[Mapping[str, Header]], StackLayout | None]
) -> dict[str, Parts]:
    """Takes the quantised stacks out of `tensors`, and returns their experts' layers by name."""
    stacks: defaultdict[str, Parts] = defaultdict(dict)
    for name, shard in tensors.items():
        if not name.endswith("bias") and (match := STACKED.fullmatch(name)):
            part = f"weight_{match['suffix'][1:]}" if match["suffix"] else "weight"
            stacks[match["stack"]][part] = StoredPart(shard, name, shard.headers[name])
    layers: dict[str, Parts] = {}
    for stack, parts in stacks.items():
        if parts.keys() == {"weight"} and parts["weight"].header.dtype in PLAIN_DTYPES:
            continue
        if not (layout := layout_of({part: each.header for part, each in parts.items()})):
            raise StartupError(f"The tensor {stack} is quantised, but this format's experts must be stored one by one.")
        layers |= _experts_in(stack, parts, layout)
        for each in parts.values():
            del tensors[each.name]
    return layers


def _experts_in(stack: str, parts: Parts, layout: StackLayout) -> dict[str, Parts]:
    experts, _, projection = stack.rpartition(".")
    is_split = layout is StackLayout.HALVES and projection == "gate_up_proj"
    projections = ("gate_proj", "up_proj") if is_split else (projection,)
    codes = max(parts.values(), key=lambda each: each.header.elements)
    if len(codes.header.shape) < 3:
        raise StartupError(f"The tensor {codes.name} has shape {codes.header.shape}, which is no stack of experts.")
    count = codes.header.shape[0]
    names = [f"{experts}.{number}.{each}" for number in range(count) for each in projections]
    return {
        name: {part: _piece(each, piece, count, len(projections), layout) for part, each in parts.items()}
        for piece, name in enumerate(names)
    }


def _piece(whole: StoredPart, piece: int, experts: int, halves: int, layout: StackLayout) -> StoredPart:
    shape, dtype = whole.header
    if whole.header.elements == 1:  # one scale for all experts
        return StoredPart(whole.shard, whole.name, Header((), dtype))
    own = shape[1:] or (1,)
    if shape[0] != experts or own[0] % halves:
        each = "the gate and the up projection of each" if halves > 1 else "each"
        raise StartupError(f"The tensor {whole.name} has shape {shape}, with no share for {each} of {experts} experts.")
    own = own[0] // halves, *own[1:]
    is_transposed = layout is StackLayout.TRANSPOSED and len(own) == 2
    header = Header(own[::-1] if is_transposed else own, dtype)
    return StoredPart(whole.shard, whole.name, header, piece, experts * halves, is_transposed)
