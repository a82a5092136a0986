"""What the frontend and the engine's core say to each other, in one process or between two."""

from msgspec import Struct
from msgspec.structs import replace

from headway.engine.pooling import PoolingSpec
from headway.engine.weights.peft import LoraWeights, Shape
from headway.sampling.grammar import Grammar
from headway.sampling.params import SamplingParams
from headway.sampling.sampler import Sample
from headway.scheduling.limits import Limits
from headway.scheduling.listing import QueueEntry
from headway.scheduling.plan import ImageSpan, Move
from headway.scheduling.scheduler import Load
from headway.scheduling.sequence import FinishReason, Tenant
from headway.scheduling.targets import Targets

Log = list[tuple[int, str]]  # levels and lines, for the frontend's logger


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Past(Struct, frozen=True, array_like=True):
    """What an earlier engine knew of a sequence, besides its tokens."""

    first_scheduled_s: float | None = None
    released_s: float | None = None
    on_target: bool = False
    preemptions: int = 0
    suspect_until: int = 0  # it runs alone until it has this many tokens


class PromptImage(Struct, frozen=True, array_like=True):
    """An image as its client sent it. Its pixels would be a hundred times as large, so they are made when needed."""

    span: ImageSpan
    file: bytes


class EngineCoreRequest(Struct, frozen=True, array_like=True):
    """A valid sequence. With `token_ids` past `prompt_length`, it goes on exactly where an earlier engine stopped."""

    request_id: int
    token_ids: list[int]
    prompt_length: int
    max_length: int
    stop_token_ids: frozenset[int]
    params: SamplingParams
    seed: int
    priority: int
    arrival_s: float  # by the frontend's time.monotonic(), as are all times here
    targets: Targets = Targets()
    tenant: Tenant = Tenant()
    cache_scope: bytes | None = None  # it shares KV blocks with requests of the same scope, and None is no scope
    grammar: Grammar | None = None
    past: Past = Past()
    lora_id: int = 0  # of an adapter that the engine has, if it isn't 0
    generation_prompt_tokens: int = 0  # it matters only to a cache that needs checkpoints
    may_call_tools: bool = False  # then its prefix is kept for their results, until an `EndToolWait`
    images: tuple[PromptImage, ...] = ()
    second_segment: int = 0  # the position at which the second text of a pair begins, if it is one


class AddChoices(Message, frozen=True):
    """A request's choices. What they have in common can be long, so only the first carries it."""

    choices: list[EngineCoreRequest]

    @staticmethod
    def pack(first: EngineCoreRequest, *rest: EngineCoreRequest) -> "AddChoices":
        blanks = {"params": SamplingParams(), "stop_token_ids": frozenset[int](), "grammar": None, "images": ()}
        return AddChoices([first, *(replace(each, **blanks) for each in rest)])

    def unpack(self) -> list[EngineCoreRequest]:
        common = {name: getattr(self.choices[0], name) for name in ("params", "stop_token_ids", "grammar", "images")}
        return [replace(each, **common) for each in self.choices]


class Vocabulary(Message, frozen=True):
    """What grammars need to know of the tokenizer. It comes before any request that has one."""

    tokenizer_json: str
    size: int
    eos_token_ids: list[int]


class SetLora(Message, frozen=True):
    """Gives an engine an adapter. Without weights it takes one back, which no request there uses any more."""

    lora_id: int
    weights: LoraWeights | None


class Abort(Message, frozen=True):
    request_id: int


class EndToolWait(Message, frozen=True):
    """Says that a request which has ended called none of its tools."""

    request_id: int


class Reprioritise(Message, frozen=True):
    request_id: int
    priority: int


class SetPaused(Message, frozen=True):
    request_id: int
    paused: bool


class Ping(Message, frozen=True):
    """Wakes an idle engine, so that it shows a pulse."""


class SetClock(Message, frozen=True):
    """Tells an engine on another machine how far the frontend's `time.monotonic` is ahead of its own."""

    offset_s: float


class Inspect(Message, frozen=True):
    """Asks for a `Listing`. Answers come in the order of the questions."""

    request_ids: frozenset[int] | None
    offset: int
    limit: int


class Listing(Message, frozen=True):
    entries: list[QueueEntry]


class Started(Message, frozen=True):
    """Sent before the requests' first step runs, since from then on they can't be turned away."""

    request_ids: tuple[int, ...]


class Fetched(Message, frozen=True):
    """Says where the model's files are, so that the frontend loads the tokenizer while the weights load."""

    folder: str


class EngineInfo(Message, frozen=True):
    """Says that an engine has loaded, and what: the model's sizes, and its capacity."""

    folder: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    slots: int
    blocks: int
    cache_bytes: int
    cached_tokens: int  # about how many its prefix cache holds
    on_gpu: bool
    limits: Limits
    load: Load
    log: Log
    lora_targets: dict[str, Shape] = {}  # the matrices that adapters may change
    pooling: PoolingSpec | None = None  # then every request ends in a `Pooled`, and none gets a token
    why_no_images: str | None = "This model takes no images."


class Failed(Message, frozen=True):
    reason: str


class Fault(Message, frozen=True):
    """An exception in the engine process. Unless it is one request's alone, the process ends."""

    traceback: str
    request_id: int | None = None


class NewToken(Struct, frozen=True, array_like=True, gc=False):
    request_id: int
    position: int
    sample: Sample
    finish_reason: FinishReason | None
    first_scheduled_s: float
    preemptions: int
    ahead: bool = False
    cached_tokens: int = 0  # of its prompt, that it didn't have to compute before its first token
    prompt_scores: tuple[Sample, ...] = ()  # with the first token, for each of the prompt's but the first


class Pooled(Struct, frozen=True, array_like=True, gc=False):
    """The end of a pooling model's request, which has no token."""

    request_id: int
    values: bytes  # float32, as many as `PoolingSpec.size`
    first_scheduled_s: float
    preemptions: int
    cached_tokens: int = 0


class StepReport(Message, frozen=True):
    tokens: list[NewToken]
    load: Load
    failures: dict[int, str] = {}  # requests that their grammars have ended, and why
    moves: tuple[Move, ...] = ()
    recomputed: dict[int, int] = {}  # tokens, by request
    planned_s: float = 0
    size: int = 0  # how many tokens were planned
    pooled: list[Pooled] = []
    bad_images: dict[int, str] = {}  # requests that an image has ended, and why


ToEngine = (
    Vocabulary | SetLora | AddChoices | Abort | EndToolWait | Reprioritise | SetPaused | Inspect | Ping | SetClock
)
FromEngine = Fetched | EngineInfo | Failed | Fault | Started | StepReport | Listing
