"""Runs the app on uvicorn, from binding the port to shutting down."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from dataclasses import replace

import uvicorn
import uvloop
from fastapi import FastAPI

from headway.api.app import create_app
from headway.api.keys import Keys
from headway.engine.async_engine import AsyncLLMEngine
from headway.engine.config import EngineConfig
from headway.engine.dispatcher import DEFAULT_QUEUED_REQUESTS
from headway.errors import StartupError

logger = logging.getLogger(__name__)

BACKLOG = 4096
GOODBYE_S = 5  # how long clients get to finish sending and reading


def run_server(config: EngineConfig, host: str, port: int, keys: Keys, stream_hold_s: float) -> None:
    """Serve until a signal says to stop. Raises `HeadwayError` if the engine can't start, or dies."""
    engine = AsyncLLMEngine(_fit_queue(config, _raise_open_file_limit()))
    with _listen(host, port) as listener:  # first, so that a busy port doesn't cost a download
        uvloop.run(_serve(engine, create_app(engine, keys, stream_hold_s), keys, listener))


class _Server(uvicorn.Server):
    def __init__(self, engine: AsyncLLMEngine, app: FastAPI) -> None:
        settings = uvicorn.Config(
            app,
            # httptools drops the body of a request that offers an upgrade to HTTP/2, as curl's and Java's may.
            http="h11",
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
            log_config=None,
            access_log=False,
        )
        super().__init__(settings)
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._engine.close()  # open requests get their error now, instead of being cut off later
        asyncio.get_running_loop().call_later(GOODBYE_S, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _serve(engine: AsyncLLMEngine, app: FastAPI, keys: Keys, listener: socket.socket) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises the signal again after it has shut down, which is no reason for a failing exit status.
        signal.signal(number, lambda *_: None)
    if keys.file:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, keys.reload)
    server = _Server(engine, app)
    serving = asyncio.create_task(server.serve([listener]))  # answers 503 until the model is loaded
    try:
        logger.info("Loading %s, to serve it at %s", engine.config.model, _url(listener))
        await engine.start()
        gc.freeze()  # else every full collection walks all of transformers, and stalls every stream
        logger.info("Ready at %s", _url(listener))
        await engine.wait_closed()
    except StartupError:
        if not server.should_exit:  # else we were told to stop while loading
            raise
    finally:
        server.should_exit = True
        await serving


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise StartupError(f"Can't listen on {host}, port {port}: {reason}. See --host and --port.") from error


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _raise_open_file_limit() -> int:
    """Every waiting request holds a connection, and the usual limit is 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if most == resource.RLIM_INFINITY else most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _fit_queue(config: EngineConfig, open_files: int) -> EngineConfig:
    """Leaves files for the running requests, and for the connections that get a 429 or ask for /health."""
    room = max(0, open_files * 3 // 4 - (config.max_num_seqs or min(256, open_files // 4)))
    if config.max_num_queued_reqs is None:
        return replace(config, max_num_queued_reqs=min(DEFAULT_QUEUED_REQUESTS, room))
    if config.max_num_queued_reqs > room:
        logger.warning("The open-file limit (ulimit -Hn) leaves room for only about %d queued requests", room)
    return config
