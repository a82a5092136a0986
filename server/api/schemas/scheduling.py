"""Priorities and latency targets."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from headway.api.schemas.body import Body, ClosedBody
from headway.scheduling.targets import MAX_DURATION_MS

Priority = Annotated[int, Field(ge=-(2**31), lt=2**31, description="Lower goes first.")]
DurationMs = Annotated[float, Field(gt=0, le=MAX_DURATION_MS)]
ServiceTier = Literal["auto", "on_demand", "default", "flex", "scale", "priority", "fast", "ultrafast"]


class SchedulingFields(ClosedBody):
    priority: Priority | None = None
    ttft_slo_ms: DurationMs | None = None
    tpot_slo_ms: DurationMs | None = None
    buffer_response: bool | None = None
    max_queue_ms: DurationMs | None = None


class PriorityChange(Body):
    model_config = ConfigDict(extra="forbid")

    priority: Priority
