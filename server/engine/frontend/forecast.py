"""How long a new request would wait on one replica."""

from headway.engine.frontend.request_state import Observer, RequestState, SequenceState
from headway.engine.process.messages import EngineInfo
from headway.engine.processing.outputs import RequestOutput
from headway.scheduling.admission.forecast import Forecast, Group
from headway.scheduling.cost import Speed
from headway.scheduling.sequence import Tenant


class WaitForecast(Observer):
    """Observes the requests on one replica, and keeps the scheduler's `Forecast` up to date with them."""

    def __init__(self, info: EngineInfo, *, fcfs: bool) -> None:
        self.load = info.load
        self._fcfs = fcfs
        self._forecast = Forecast(info.slots)
        self._generating: dict[int, SequenceState] = {}  # those that have had a token from this replica

    @property
    def speed(self) -> Speed:
        return self.load.speed

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        wanting_slots = [
            (self._group(each.request.priority, each.request.tenant), self._expected_output(each))
            for each in self._generating.values()
            if not (each.request.paused or each.is_ahead)
        ]
        return self._forecast.wait_s(self._group(priority, tenant), wanting_slots, self.load.speed)

    def follow(self, request: RequestState) -> None:
        request.observers.append(self)
        self.on_reschedule(request)

    def unfollow(self, request: RequestState) -> None:
        request.observers.remove(self)
        for sequence in request.sequences.values():
            self._forget(sequence)

    def on_reschedule(self, request: RequestState) -> None:
        group = self._group(request.priority, request.tenant)
        for sequence in request.sequences.values():
            if request.paused:
                self._forecast.discard(sequence.id)
            elif sequence.id not in self._generating:
                prompt_tokens = sequence.length if sequence.processor.is_first_of_its_prompt else 0
                self._forecast.put(sequence.id, group, prompt_tokens, self._expected_output(sequence))

    def on_token(self, sequence: SequenceState, output: RequestOutput, now_s: float) -> None:
        self._forget(sequence)
        if not output.finish_reason:
            self._generating[sequence.id] = sequence

    def _forget(self, sequence: SequenceState) -> None:
        self._forecast.discard(sequence.id)
        self._generating.pop(sequence.id, None)

    def _group(self, priority: int, tenant: Tenant) -> Group:
        return priority, Tenant() if self._fcfs else tenant

    def _expected_output(self, sequence: SequenceState) -> int:
        tokens_left, may_stop = sequence.processor.tokens_left, sequence.processor.request.stop_token_ids
        return min(tokens_left, self.load.typical_answer_tokens) if may_stop else tokens_left
