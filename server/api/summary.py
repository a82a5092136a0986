"""What a reply says about its request as a whole, over all the choices."""

from dataclasses import dataclass

from headway.engine.outputs import RequestOutput


@dataclass(frozen=True, kw_only=True)
class Summary:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    priority: int
    queue_ms: float
    ttft_ms: float
    preemptions: int
    slo_met: bool | None
    finish_reasons: list[str]


def summarise(endings: list[RequestOutput], n: int) -> Summary:
    """`endings` has each choice's last output, in the order in which they came."""
    one_for_each_prompt = [ending for ending in endings if ending.index % n == 0]
    return Summary(
        prompt_tokens=sum(ending.prompt_tokens for ending in one_for_each_prompt),
        cached_tokens=sum(ending.cached_tokens for ending in one_for_each_prompt),
        completion_tokens=sum(ending.completion_tokens for ending in endings),
        priority=endings[-1].priority,
        queue_ms=min(ending.queue_ms for ending in endings),
        ttft_ms=min(ending.ttft_ms for ending in endings),
        preemptions=sum(ending.preemptions for ending in endings),
        slo_met=None if endings[-1].slo_met is None else all(ending.slo_met for ending in endings),
        finish_reasons=sorted({str(ending.finish_reason) for ending in endings}),
    )
