"""Which of a request's claims to a priority counts."""

import re

from headway.api.schemas.generation import GenerationRequest
from headway.engine.config import SchedulingPolicy
from headway.errors import InvalidRequestError

HEADER = "X-Vllm-Priority"
TIER_PRIORITIES = {"priority": -10, "fast": -10, "ultrafast": -10, "flex": 10, "default": 0, "scale": 0}


def claimed_priority(body: GenerationRequest, header: str | None, policy: SchedulingPolicy) -> int | None:
    """The header wins, so that a gateway can set it. Then come the body's number and its service tier."""
    nested = body.scheduling_params.priority if body.scheduling_params else None
    if None not in (body.priority, nested) and body.priority != nested:
        raise InvalidRequestError(
            f"priority is {body.priority}, but scheduling_params.priority is {nested}. Send only one.", "priority"
        )
    if header is not None:
        if not re.fullmatch(r"[+-]?[0-9]{1,10}", header) or not -(2**31) <= int(header) < 2**31:
            raise InvalidRequestError(f"The {HEADER} header must be a 32-bit integer, not {header!r:.40}.", HEADER)
        return int(header)
    for explicit in (body.priority, nested):
        if explicit is not None:
            return explicit
    return TIER_PRIORITIES.get(body.service_tier or "") if policy == "priority" else None


def tier_of(priority: int) -> str:
    """The `service_tier` in a reply: OpenAI's word for the priority that applied."""
    return "priority" if priority < 0 else "flex" if priority > 0 else "default"
