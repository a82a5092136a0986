"""A request's latency targets (SLOs): as a caller writes them, and as the scheduler uses them."""

import math
from dataclasses import dataclass, fields, replace

from headway.errors import InvalidRequestError

MIN_SLACK, MAX_SLACK = 0.05, 0.5  # as shares of a target, by which a paced token goes out early
FIRST_PULL, PULL = 0.1, 0.02  # and by which the first or a later one goes out earlier still, toward the beat
ROUNDING_S = 1e-6
MAX_DURATION_MS = 1e12


@dataclass(frozen=True, slots=True)
class Targets:
    """A request's `SchedulingParams` with every default filled in. What isn't set is infinite."""

    first_token_s: float = math.inf
    gap_s: float = math.inf
    max_queue_s: float = math.inf
    streamed: bool = False
    paced: bool = False
    slack_s: float = 0  # how late a paced token may reach its client, by the frontend's timers
    beat_s: float | None = None  # a time at which other paced streams release a token, so one wake-up serves them all

    @property
    def any(self) -> bool:
        return self.first_token_s < math.inf or self.gap_s < math.inf

    def release_s(self, arrival_s: float, last_release_s: float | None, ready_s: float) -> float:
        """When a token goes to the client. The frontend's timers and the scheduler's idea of a lead both use this."""
        since_s, target_s = (arrival_s, self.first_token_s) if last_release_s is None else (last_release_s, self.gap_s)
        if not self.paced or target_s == math.inf:
            return ready_s
        release_s = since_s + self._less_slack(target_s)
        if self.beat_s is not None and self.gap_s < math.inf:
            past_beat_s = (release_s - self.beat_s + ROUNDING_S) % self._less_slack(self.gap_s) - ROUNDING_S
            release_s -= min(past_beat_s, (FIRST_PULL if last_release_s is None else PULL) * target_s)
        return max(ready_s, release_s)

    def _less_slack(self, target_s: float) -> float:
        return target_s - min(max(self.slack_s, MIN_SLACK * target_s), MAX_SLACK * target_s)


@dataclass(frozen=True, kw_only=True)
class SchedulingParams:
    """Latency targets, as in docs/scheduling.md. None means the default. Bad values raise `InvalidRequestError`."""

    ttft_slo_ms: float | None = None
    tpot_slo_ms: float | None = None
    buffer_response: bool | None = None
    max_queue_ms: float | None = None

    def __post_init__(self) -> None:
        for name in ("ttft_slo_ms", "tpot_slo_ms", "max_queue_ms"):
            if (value := getattr(self, name)) is not None and not is_duration_ms(value):
                raise InvalidRequestError(f"{name} must be above 0 and at most 1e12, not {value!r:.80}.", name)
        if not isinstance(self.buffer_response, bool | None):
            message = f"buffer_response must be true or false, not {self.buffer_response!r:.80}."
            raise InvalidRequestError(message, "buffer_response")

    def over(self, defaults: "SchedulingParams") -> "SchedulingParams":
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def to_targets(self, *, streamed: bool) -> Targets:
        first_token_s, gap_s, max_queue_s = (
            math.inf if ms is None else float(ms) / 1000  # a float of NumPy's couldn't be sent to the engine
            for ms in (self.ttft_slo_ms, self.tpot_slo_ms, self.max_queue_ms)
        )
        return Targets(first_token_s, gap_s, max_queue_s, streamed, paced=streamed and bool(self.buffer_response))


def is_duration_ms(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= MAX_DURATION_MS
