"""The real engine and app on the test's event loop and a fake clock, so that a busy machine changes no outcome."""

import asyncio
import contextlib
import tempfile
import time
from functools import partial
from unittest.mock import patch

import httpx
import uvicorn
from fake_clock import fake_clock
from serving import sum_of_metric

from headway import AsyncLLMEngine
from headway.api.app import create_app
from headway.api.http.keys import Keys
from headway.api.http.listener import HeaderTimeoutProtocol
from headway.api.http.request_log import RequestLogEntry
from headway.engine.core.main import handle_message
from headway.engine.core.startup import encoder_builder
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.process.messages import Fetched, Started
from headway.engine.processing.submission import Submission
from headway.scheduling.cost import StepCost

STEP_S = 0.01


def load_untimed_core(config, **options):
    """It expects a step to take `STEP_S` and a little for each token, whatever the machine does."""
    cost = StepCost([STEP_S, 1e-5, 2e-4, 1e-9, 1e-9])
    cost.learn = lambda work, seconds: None
    with (
        patch.multiple(Profiler, measure_step_cost=lambda *_: cost, measure_block_cost=lambda *_: 1),
        patch.object(encoder_builder, "_measure_step_cost", lambda *_: cost),
    ):
        return load_core(config, **options)


class SteppedEngine:
    """In place of the engine process."""

    is_local = True

    def __init__(self, messages_per_step):
        self._messages_per_step = messages_per_step
        self._inbox, self._has_mail, self._sent = [], asyncio.Event(), asyncio.Queue()

    async def start(self, config):
        core, info = load_untimed_core(config)
        self._sent.put_nowait(Fetched(info.folder))
        self._sent.put_nowait(info)
        self._running = asyncio.create_task(self._run(core))

    def watch_for_hangs(self):
        pass

    def send(self, message):
        self._inbox.append(message)
        self._has_mail.set()

    async def receive(self):
        if isinstance(message := await self._sent.get(), Exception):
            raise message
        return message

    async def close(self):
        self._running.cancel()

    async def _run(self, core):
        frontend, heartbeat = Frontend(self._sent.put_nowait), SharedHeartbeat()
        try:
            while True:
                if not (core.has_work or core.is_compiling or self._inbox):
                    self._has_mail.clear()
                    await self._has_mail.wait()
                for _ in self._inbox[: self._messages_per_step]:
                    handle_message(self._inbox.pop(0), core, frontend, heartbeat)
                report = core.step(frontend)
                await asyncio.sleep(STEP_S)
                frontend.send(report)
        except Exception as error:
            frontend.send(error)


class Frontend:
    """As a core sees it."""

    def __init__(self, send):
        self.send = send

    def note_started(self, ids):
        self.send(Started(ids))

    def has_arrival_better_than(self, priority, left_s):
        return False


@contextlib.asynccontextmanager
async def stepped_engine(config, messages_per_step=None):
    """An `AsyncLLMEngine`. A real one may take a step between any two messages, as with `messages_per_step=1`."""
    with fake_clock(), _timed_by_fake_clock(Submission, "arrival_s"), _timed_by_fake_clock(RequestLogEntry, "began_s"):
        async with AsyncLLMEngine.on_replicas(config, [partial(SteppedEngine, messages_per_step)]) as engine:
            yield engine


def _timed_by_fake_clock(kind, field):
    """The field's default is bound to the real clock."""
    init = kind.__init__
    return patch.object(kind, "__init__", lambda *given, **named: init(*given, **{field: time.monotonic()} | named))


class SteppedServer:
    """Like `serving.Server`, but every call is awaited."""

    def __init__(self, path, http):
        self.path, self.http = path, http

    async def metric(self, name):
        return sum_of_metric((await self.http.get("/metrics")).text, name)

    async def has(self, *, running, waiting):
        async def counts_match():
            return [await self.metric(f"num_requests_{state}") for state in ("running", "waiting")] == [
                running,
                waiting,
            ]

        await until(counts_match)

    def start(self, headers=None, **body):
        """Send a long completion in the background. Cancelling the task hangs up."""
        defaults = {"prompt": "Hi", "max_tokens": 2000, "temperature": 0, "ignore_eos": True}
        return asyncio.create_task(self.http.post("/v1/completions", json=defaults | body, headers=headers))


async def until(condition):
    """Asks after each step."""
    async with asyncio.timeout(300 * STEP_S):
        while not await condition():  # noqa: ASYNC110 (the state is behind HTTP)
            await asyncio.sleep(STEP_S)


@contextlib.asynccontextmanager
async def stepped_server(config, keys=None, stream_hold_s=30):
    async with stepped_engine(config) as engine, contextlib.AsyncExitStack() as stack:
        app = create_app(engine, keys or Keys([], None), stream_hold_s)
        settings = uvicorn.Config(app, ws="none", log_config=None, access_log=False, timeout_keep_alive=10**6)
        state, path = uvicorn.server.ServerState(), stack.enter_context(tempfile.TemporaryDirectory()) + "/http"
        protocol = partial(HeaderTimeoutProtocol, settings, state, app_state={})
        stack.callback((await asyncio.get_running_loop().create_unix_server(protocol, path)).close)
        transport = httpx.AsyncHTTPTransport(uds=path, verify=False)
        async with httpx.AsyncClient(base_url="http://headway", transport=transport, timeout=None) as http:
            yield SteppedServer(path, http)
        await asyncio.gather(*state.tasks)
