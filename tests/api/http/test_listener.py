import asyncio
import socket
import time
from functools import partial

import psutil
import pytest
import uvicorn
from fake_clock import fake_clock
from starlette.responses import PlainTextResponse

from headway.api.http.listener import HEADERS_S, HeaderTimeoutProtocol, listen

REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


async def slow_app(scope, receive, send):
    await asyncio.sleep(2 * HEADERS_S)
    await PlainTextResponse("done")(scope, receive, send)


@pytest.mark.parametrize("requests", [0, 1])
async def test_connection_that_stalls_in_its_headers_is_closed_but_a_slow_reply_is_not(requests):
    config = uvicorn.Config(slow_app, log_config=None, timeout_keep_alive=10 * HEADERS_S)
    protocol = partial(HeaderTimeoutProtocol, config, uvicorn.server.ServerState(), app_state={})
    ours, theirs = socket.socketpair()
    with fake_clock():
        await asyncio.get_running_loop().connect_accepted_socket(protocol, theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(REQUEST * requests + REQUEST[:20])
        assert (await reader.read()).count(b"done") == requests
        assert time.monotonic() == (2 * requests + 1) * HEADERS_S
    writer.close()


def has_ipv6_loopback():
    return any(each.address == "::1" for addresses in psutil.net_if_addrs().values() for each in addresses)


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6")
@pytest.mark.parametrize(("host", "clients"), [("::", ["127.0.0.1", "::1"]), ("::1", ["::1"])])
def test_every_ipv6_address_means_every_ipv4_address_too(host, clients):
    with listen(host, 0) as listener:
        for client in clients:
            with socket.create_connection((client, listener.getsockname()[1])), listener.accept()[0] as connection:
                assert connection.getpeername()[0].removeprefix("::ffff:") == client


def test_broken_chunk_and_offer_of_an_upgrade_are_no_faults_of_ours(server):
    before = len(server.log)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert server.complete({"Connection": "Upgrade", "Upgrade": "h2c"}).status_code == 200
    assert not any(word in server.log[before:] for word in ("ERROR", "upgrade"))
