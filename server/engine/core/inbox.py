"""The frontend's messages on their way into the engine. A huge request, or a burst, comes in over several steps."""

import math
from collections import deque
from dataclasses import dataclass

import msgspec
from msgspec import Raw, Struct

from headway.engine.process import messages
from headway.engine.process.messages import AddChoices, EngineCoreRequest, ToEngine

# About 2 ms of decoding and adding, whichever of the two is reached first.
BYTES_IN_A_TURN, CHOICES_IN_A_TURN = 2**16, 64
SMALL_FRAME_BYTES = 2**12  # it has too few choices to be worth a look
PATIENCE = 0.25  # of a buffered stream's target for its first token


class EncodedChoices(Struct, tag="AddChoices", array_like=True):
    """`AddChoices`, with each choice still encoded."""

    choices: list[Raw]


ADD_CHOICES = msgspec.msgpack.encode(EncodedChoices([]))[:-1]  # how such a message begins
_decode_choice = msgspec.msgpack.Decoder(EngineCoreRequest).decode


@dataclass
class Turn:
    """Counts the work of adding choices between two steps, which an urgent arrival has to wait for."""

    choices: int = 0
    size_bytes: int = 0

    @property
    def is_full(self) -> bool:
        return self.choices >= CHOICES_IN_A_TURN or self.size_bytes >= BYTES_IN_A_TURN

    def count(self, choices: int, size_bytes: int) -> None:
        self.choices += choices
        self.size_bytes += size_bytes


class PartlyAdded:
    """A message of which the engine has only the first choices so far."""

    def __init__(self, choices: list[Raw]) -> None:
        self.first, last = _decode_choice(choices[0]), _decode_choice(choices[-1])
        self.ids = range(self.first.request_id, last.request_id + 1)
        self.rest = deque(choices[1:])
        self.aborted: set[int] = set()

    def fill(self, turn: Turn) -> list[ToEngine]:
        """Its next choices, as many as the turn has room for."""
        choices: list[EngineCoreRequest] = []
        while self.rest and not turn.is_full:
            turn.count(1, len(encoded := self.rest.popleft()))
            choices.append(_decode_choice(encoded))
        _, *whole = AddChoices([self.first, *choices]).unpack()
        wanted = [each for each in whole if each.request_id not in self.aborted]
        return [AddChoices(wanted)] if wanted else []


class Inbox:
    """Decodes messages and keeps their order, except that others may overtake a huge request's later choices."""

    def __init__(self) -> None:
        # Since the last `take`: for each time that arrivals can wait for a step to end, the best of their priorities.
        self._arrivals: dict[float, int] = {}
        self._decoder = msgspec.msgpack.Decoder(ToEngine)
        self._ready: list[ToEngine] = []
        self._partly_added: list[PartlyAdded] = []
        self._taken_whole = Turn()  # of the messages with several choices, since the last `take`
        self._was_put_off = False

    def __bool__(self) -> bool:
        return bool(self._ready or self._partly_added)

    def put(self, frame: bytes) -> None:
        message = self._first_turn_of(frame) or self._decoder.decode(frame)
        match message:
            case AddChoices([first, *_]):
                # A buffered stream's first token is held back anyway, so a step needn't be thrown away for it.
                holds_first_token = first.targets.paced and first.targets.first_token_s < math.inf
                self._note_arrival(first.priority, PATIENCE * first.targets.first_token_s if holds_first_token else 0)
            case messages.Abort(request_id):
                for each in self._holding(request_id):
                    each.aborted.add(request_id)
            case messages.Reprioritise(request_id, priority):
                self._note_arrival(priority, 0)
                self._complete(self._holding(request_id))
            case messages.SetPaused(request_id):
                self._complete(self._holding(request_id))
            case messages.Inspect():
                self._complete(self._partly_added)
        self._ready.append(message)

    def take(self) -> list[ToEngine]:
        """What to handle before the next step."""
        if waiting := sorted(self._partly_added, key=lambda each: each.first.priority):
            # Never twice in a row, so that its choices reach the scheduler however many better ones arrive.
            self._was_put_off = not self._was_put_off and self.has_arrival_better_than(waiting[0].first.priority, 0)
            turn = Turn()
            for each in waiting:
                if self._was_put_off or turn.is_full:
                    break
                self._ready += each.fill(turn)
        self._partly_added = [each for each in self._partly_added if each.rest and len(each.aborted) < len(each.ids)]
        taken, self._ready, self._arrivals, self._taken_whole = self._ready, [], {}, Turn()
        return taken

    def has_arrival_better_than(self, priority: float, left_s: float) -> bool:
        """Whether something more urgent has come, which can't wait for a step that has `left_s` to go."""
        return any(best < priority and patience_s <= left_s for patience_s, best in self._arrivals.items())

    def _note_arrival(self, priority: int, patience_s: float) -> None:
        self._arrivals[patience_s] = min(priority, self._arrivals.get(patience_s, priority))

    def _first_turn_of(self, frame: bytes) -> AddChoices | None:
        if len(frame) <= SMALL_FRAME_BYTES or not frame.startswith(ADD_CHOICES):
            return None
        choices = msgspec.msgpack.decode(frame, type=EncodedChoices).choices
        if len(choices) == 1:
            return None
        if len(frame) <= BYTES_IN_A_TURN and len(choices) <= CHOICES_IN_A_TURN and not self._taken_whole.is_full:
            self._taken_whole.count(len(choices), len(frame))
            return None
        self._partly_added.append(request := PartlyAdded(choices))
        return AddChoices([request.first])

    def _holding(self, request_id: int) -> list[PartlyAdded]:
        return [each for each in self._partly_added if request_id in each.ids]

    def _complete(self, requests: list[PartlyAdded]) -> None:
        for request in requests:
            while request.rest:
                self._ready += request.fill(Turn())
