import asyncio
import socket
from functools import partial

import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from headway.api.listener import ImpatientProtocol

REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


async def slow_app(scope, receive, send):
    await asyncio.sleep(0.6)
    await PlainTextResponse("done")(scope, receive, send)


@pytest.mark.parametrize("requests", [0, 1])
async def test_connection_that_stalls_in_its_headers_is_closed_but_a_slow_reply_is_not(monkeypatch, requests):
    monkeypatch.setattr("headway.api.listener.HEADERS_S", 0.3)
    config = uvicorn.Config(slow_app, log_config=None, timeout_keep_alive=600)
    protocol = partial(ImpatientProtocol, config, uvicorn.server.ServerState(), app_state={})
    async with await asyncio.get_running_loop().create_server(protocol, "127.0.0.1") as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(REQUEST * requests + REQUEST[:20])
        assert (await reader.read()).count(b"done") == requests
        writer.close()


def test_broken_chunk_and_offer_of_an_upgrade_are_no_faults_of_ours(server):
    before = len(server.log)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert server.complete({"Connection": "Upgrade", "Upgrade": "h2c"}).status_code == 200
    assert not any(word in server.log[before:] for word in ("ERROR", "upgrade"))
