"""The parts of the check, in the order in which they run, and the names by which --only picks them."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass

from gpu import throughput
from gpu.client import Client
from gpu.results import Note
from gpu.same_bits import same_bits
from gpu.scale import Scale
from gpu.urgent import urgent

Workload = Callable[[Client, Scale, Note], Awaitable[None]]


@dataclass(frozen=True)
class Part:
    name: str
    expected_s: float  # on an H100, without a server's start. With less time left, the part is skipped
    _: KW_ONLY
    baseline: str | None = None  # the part that its figures are compared with
    takes_previews: bool = True


@dataclass(frozen=True)
class Served(Part):
    """A workload for the HTTP server. Neighbours with the same flags share one."""

    workload: Workload
    flags: tuple[str, ...] = ()
    is_interpreted: bool = False  # in a rehearsal. The interpreter is too slow for all of them


@dataclass(frozen=True)
class Stage(Part):
    """A function of the same name in `module`, run in a process of its own, which has the whole GPU."""

    module: str


@dataclass(frozen=True)
class Tests(Part):
    """The tests that use a GPU. They get all the time that is left."""


DETERMINISTIC = ("--deterministic",)
# Random weights, rounded at load. Their rows need few slots, and with fewer graphs a server starts sooner.
FP8, W4A16 = (("--quantization", name, "--max-num-seqs", "32") for name in ("fp8", "int4"))
# The table comes first, so that whatever runs long costs something else.
PARTS = [
    Stage("limits", 10, module="limits", takes_previews=False),
    Served("defaults", 13, workload=throughput.prefill, takes_previews=False),
    Served("one-stream", 5, workload=throughput.one_stream, is_interpreted=True),
    Served("prefill", 13, workload=throughput.prefill),
    Served("decode", 38, workload=throughput.decode),
    Served("sampled", 40, workload=throughput.sampled, baseline="decode"),
    Served("long-context", 5, workload=throughput.long_context, baseline="limits"),
    Served("urgent", 45, workload=urgent),
    Served("fp8-one-stream", 4, workload=throughput.one_stream, flags=FP8),
    Served("fp8-prefill", 9, workload=throughput.prefill, flags=FP8),
    Served("w4a16-one-stream", 3, workload=throughput.one_stream, flags=W4A16),
    Served("same-bits", 15, workload=same_bits, flags=DETERMINISTIC),
    Served("deterministic-prefill", 16, workload=throughput.prefill, flags=DETERMINISTIC, baseline="prefill"),
    Served("deterministic-decode", 47, workload=throughput.decode, flags=DETERMINISTIC, baseline="decode"),
    Stage("mixture", 35, module="families", baseline="limits"),
    Stage("hybrid", 30, module="families", baseline="limits"),
    Stage("attention", 25, module="attention"),
    Tests("checks", 20, takes_previews=False),
    Stage("priority", 100, module="in_process", baseline="limits"),
    Stage("fcfs", 70, module="in_process"),
    Stage("transformers", 60, module="in_process", takes_previews=False),
]
TABLE = [part.name for part in PARTS if isinstance(part, Served)]
GROUPS = {
    "table": TABLE,
    "deterministic": [part.name for part in PARTS if isinstance(part, Served) and part.flags == DETERMINISTIC],
    "quantized": [part.name for part in PARTS if isinstance(part, Served) and part.flags in (FP8, W4A16)],
    "families": ["mixture", "hybrid"],
    "in-process": ["priority", "fcfs", "transformers"],
}
DEFAULT = ["table", "families", "checks"]


def select(names: list[str]) -> list[Part]:
    """The parts that these names or groups stand for, with their baselines."""
    wanted = {member for name in names for member in GROUPS.get(name, [name])}
    wanted |= {part.baseline for part in PARTS if part.name in wanted}
    return [part for part in PARTS if part.name in wanted]
