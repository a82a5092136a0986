"""A server that runs in this process, for tests to break, and its log."""

import asyncio
import logging
import socket
import threading
from functools import partial

import httpx
import pytest
import uvicorn
from guarded_app import HEADERS
from in_process import SteppedEngine
from serving import Server, wait_until

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.http.keys import Keys
from headway.api.http.listener import listen, url_of


@pytest.fixture(scope="module")
def server(tiny_model):
    config = EngineConfig(model=str(tiny_model), max_num_seqs=1)
    engine = AsyncLLMEngine.on_replicas(config, [partial(SteppedEngine, None)])
    app = create_app(engine, Keys(["sk-SECRET"], None), stream_hold_s=30)
    web = uvicorn.Server(uvicorn.Config(app, http="h11", lifespan="off", log_config=None, access_log=False))

    async def run():
        async with engine:
            await web.serve([listener])

    with listen("127.0.0.1", 0) as listener, httpx.Client(headers=HEADERS, timeout=60) as http:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        (thread := threading.Thread(target=asyncio.run, args=[run()])).start()
        wait_until(lambda: web.started or not thread.is_alive())
        it = Server(None, None)
        it.app, it.url, it.address, it.http = app, url_of(listener, tls=None), listener.getsockname(), http
        http.base_url = it.url
        yield it
        web.should_exit = True
        thread.join()


@pytest.fixture
def lines(caplog):
    """Gives the server's records so far. None may hold a secret, or more than a line."""
    caplog.set_level(logging.INFO, "headway.api")

    def logged():
        records = [each for each in caplog.records if each.name.startswith(("headway", "uvicorn"))]
        for each in records:
            assert "SECRET" not in repr(vars(each))
            assert each.getMessage().isprintable()
            assert not each.exc_info
        return records

    return logged
