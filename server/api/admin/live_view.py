"""The live view: its page, and the data that the page polls."""

import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from headway.api.admin.pages import Page
from headway.api.http.keys import ApiKey
from headway.api.http.middleware import key_of
from headway.api.http.wire import Json, JsonResponse
from headway.engine.client import EngineClient
from headway.engine.observability.metrics import USUAL_PRIORITIES
from headway.engine.observability.timeline import MAX_WINDOW_S, TimelineIndex, Track

FORECAST_BUDGET_S = 0.02  # of processor time: a forecast gets dear when thousands of priorities are in use


class LiveViewRoutes:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._page = Page("index.html")
        self.router = APIRouter()
        self.router.get("/", include_in_schema=False)(self.redirect_to_page)
        self.router.get("/ui", response_class=HTMLResponse)(self.show_page)
        self.router.get("/scheduler/timeline")(self.show_timeline)

    async def redirect_to_page(self, request: Request) -> Response:
        prefix = request.scope.get("root_path") or "."  # relative, in case a proxy has a prefix that we weren't told of
        return RedirectResponse(f"{prefix}/ui")

    async def show_page(self) -> Response:
        return self._page.response()

    async def show_timeline(
        self, request: Request, window_s: Annotated[int, Query(ge=1, le=MAX_WINDOW_S)] = 30
    ) -> Response:
        """Answers 200 in every state of the server, since the state is part of the answer."""
        key = key_of(request)
        answer: Json = {"model": self._engine.config.model_name, "key": key.tenant.name or None, "admin": key.admin}
        answer["state"] = self._engine.status
        if answer["state"] not in ("loading", "stopped"):
            answer |= _server_facts(self._engine) | _requests_seen_by(key, self._engine, window_s)
        return JsonResponse(answer, headers={"Cache-Control": "no-store"})


def _server_facts(engine: EngineClient) -> Json:
    load = engine.load()
    return {
        **{name: getattr(load, name) for name in ("running", "waiting", "kv_usage", "slots")},
        "max_model_len": engine.info.max_model_len,
        "scheduling_policy": engine.config.scheduling_policy,
        "generates": not engine.info.pooling,
        "chat": bool(engine.inputs.tokenizer.chat_template),
        "tokens_generated": engine.timeline.tokens_generated(),
    }


def _requests_seen_by(key: ApiKey, engine: EngineClient, window_s: int) -> Json:
    index, now_s = engine.timeline.index(None if key.admin else key.tenant.name), time.monotonic()
    tracks, left_out = index.select(now_s - window_s)
    is_fcfs = engine.config.scheduling_policy == "fcfs"
    usual = (0,) if is_fcfs else (max(each, key.best_priority) for each in USUAL_PRIORITIES)
    priorities = sorted({*usual, *(track.priority for track in tracks)})
    return {
        "best_priority": key.best_priority,
        "priorities": _priority_entries(priorities, index, key, engine),
        "requests": [_request_entry(track, now_s) for track in tracks],
        "left_out": left_out,
    }


def _priority_entries(priorities: list[int], index: TimelineIndex, key: ApiKey, engine: EngineClient) -> list[Json]:
    entries: list[Json] = []
    deadline_s = time.thread_time() + FORECAST_BUDGET_S
    for priority in priorities:
        is_affordable = time.thread_time() < deadline_s
        wait_ms = round(1000 * engine.expected_wait_s(priority, key.tenant), 1) if is_affordable else None
        entries.append({"priority": priority, "expected_wait_ms": wait_ms, "counts": index.counts_at(priority)})
    return entries


def _request_entry(track: Track, now_s: float) -> Json:
    def ago_ms(moment_s: float) -> int:
        return round(1000 * (now_s - moment_s))

    return {
        "id": track.name,
        "request_id": track.label,
        "key": track.key or None,
        "priority": track.priority,
        "choices": track.choices,
        "completion_tokens": track.tokens,
        "phases": [{"state": each.state, "began_ms_ago": ago_ms(each.since_s)} for each in track.history],
        **track.clock.times(now_s).report(),
        "ended_ms_ago": None if track.ended_s is None else ago_ms(track.ended_s),
        "outcome": track.outcome,
    }
