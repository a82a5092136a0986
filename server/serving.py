"""Runs a server, from binding the port to shutting down: the app on uvicorn, the engine, and the store's worker."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import FrameType

import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.config import LOG_LEVELS

from headway.api.http.keys import Keys
from headway.api.http.listener import AcceptLoop, HeaderTimeoutProtocol, listen, max_connections, url_of
from headway.api.settings import ApiSettings
from headway.cluster.deployment import replicas_on_ray
from headway.engine.async_engine import AsyncLLMEngine
from headway.engine.config import DEFAULT_QUEUED_REQUESTS, EngineConfig
from headway.errors import EngineUnavailableError, StartupError
from headway.garbage import keep_collections_short
from headway.host import raise_open_file_limit
from headway.turns import SWITCH_INTERVAL_S

logger = logging.getLogger("headway.api.server")  # the name that JSON logs show

GOODBYE_S = 5  # how long clients get to finish sending and reading
DRAIN_POLL_S = 0.05


def run_server(
    config: EngineConfig,
    host: str,
    port: int,
    keys: Keys,
    stream_hold_s: float,
    settings: ApiSettings = ApiSettings(),
    tls: ssl.SSLContext | None = None,
) -> None:
    """Serve until a signal says to stop. Raises `HeadwayError` if the engine can't start, or dies for good."""
    raise_open_file_limit()
    hide_torch(config)
    if settings.uvicorn_log_level:  # not by uvicorn's own setting, which would also trace paths and queries
        logging.getLogger("uvicorn.error").setLevel(LOG_LEVELS[settings.uvicorn_log_level])
    # The port comes first, so that a busy one doesn't cost a download.
    with listen(host, port) as listener, _engine_for(config, settings) as engine:
        uvloop.run(_serve(engine, keys, stream_hold_s, listener, tls, settings))


@contextlib.contextmanager
def _engine_for(config: EngineConfig, settings: ApiSettings) -> Iterator[AsyncLLMEngine]:
    config = _fit_queue(config, settings.replicas or 1)
    if settings.replicas:
        with replicas_on_ray(config, settings.replicas, settings.ray_address) as (config, launchers):
            yield AsyncLLMEngine.on_replicas(config, launchers)
    else:
        yield AsyncLLMEngine(config)


class _Server(uvicorn.Server):
    def __init__(self, engine: AsyncLLMEngine, app: ASGIApp, tls: ssl.SSLContext | None, drain_s: float) -> None:
        settings = uvicorn.Config(
            app,
            # httptools drops the body of a request that offers an upgrade to HTTP/2, as curl's and Java's may.
            http=HeaderTimeoutProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
        )
        super().__init__(settings)
        self._engine = engine
        self._tls = tls
        self._drain_s = drain_s

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:  # a second signal ends the drain
            self._drain_s = 0
        super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        protocol = partial(HeaderTimeoutProtocol, self.config, self.server_state, app_state={})
        connections = self.server_state.connections
        self._accept_loops = [AcceptLoop(listener, protocol, connections, self._tls) for listener in sockets or []]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        with contextlib.suppress(EngineUnavailableError):  # then there is nothing to drain
            await self._drain()
        for accept_loop in self._accept_loops:
            accept_loop.stop()
        await self._engine.close()  # open requests get their error now, instead of being cut off later
        asyncio.get_running_loop().call_later(GOODBYE_S, self._drop_connections)
        await super().shutdown(sockets)

    async def _drain(self) -> None:
        """The port stays open meanwhile, so that /ready and new requests get their 503."""
        engine, began_s = self._engine, time.monotonic()
        engine.drain("The server is shutting down.")
        if engine.requests:
            logger.info("Letting %d requests finish, for up to %g s", len(engine.requests), self._drain_s)
        while engine.load().readers and time.monotonic() < began_s + self._drain_s:  # noqa: ASYNC110 (a signal sets it)
            await asyncio.sleep(DRAIN_POLL_S)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _serve(
    engine: AsyncLLMEngine,
    keys: Keys,
    stream_hold_s: float,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    settings: ApiSettings,
) -> None:
    if not settings.replicas:  # those may be slow to appear, and probes need an answer meanwhile
        await engine.launch()
    from headway.api.app import create_app  # imported late, while the engine process imports torch
    from headway.batch.worker.worker import working_on_batches
    from headway.store.database import Store
    from headway.store.location import database_url_of

    store = Store(database_url_of(settings.data_dir, settings.database_url), settings.max_store_bytes)
    app = create_app(engine, keys, stream_hold_s, settings, store)
    model = app.state.model
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises the signal again after it has shut down, which is no reason for a failing exit status.
        signal.signal(number, lambda *_: None)
    if keys.file:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, keys.reload)
    server = _Server(engine, app, tls, settings.shutdown_timeout)
    serving = asyncio.create_task(server.serve([listener]))  # answers 503 until the model is loaded
    url = url_of(listener, tls)
    try:
        logger.info("Loading %s, to serve it at %s", engine.config.model, url)
        await engine.start()
        model.log_what_was_found()
        keep_collections_short(lambda: len(server.server_state.connections))
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        async with model.usage.saving_regularly(), working_on_batches(model, keys):
            logger.info("Ready at %s with the live view on %s%s/ui", url, url, settings.root_path.rstrip("/"))
            await engine.wait_closed()
    except StartupError:
        if not server.should_exit:  # else we were told to stop while loading
            raise
    finally:
        server.should_exit = True
        await serving
        store.close()


def hide_torch(config: EngineConfig) -> None:
    """Keeps transformers from importing torch, and some 230 MB with it, into this process, which only tokenizes.

    That is not for `AsyncLLMEngine` to do, since its process belongs to the caller.
    """
    if config.trust_remote_code:  # the model's code may import it
        return
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it found no torch


def _fit_queue(config: EngineConfig, replicas: int) -> EngineConfig:
    """Leaves connections for the running requests, and for those that get a 429 or ask for /health."""
    connections = max_connections()
    room = max(
        0, connections * 7 // 8 - (replicas * (config.max_num_seqs or 0) or min(256 * replicas, connections // 4))
    )
    if config.max_num_queued_reqs is None and room < DEFAULT_QUEUED_REQUESTS:
        logger.info("The open-file limit (ulimit -Hn) bounds the queue at %d requests", room)
        return replace(config, max_num_queued_reqs=room)
    if (config.max_num_queued_reqs or 0) > room:
        logger.warning("The open-file limit (ulimit -Hn) leaves room for only about %d queued requests", room)
    return config
