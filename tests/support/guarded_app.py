"""Sends requests to an app that has a key, and reads what it logged and counted."""

import re
import socket

import httpx

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.http import bodies
from headway.api.http.keys import Keys
from headway.api.settings import ApiSettings

HEADERS = {"Authorization": "Bearer sk-SECRET", "Content-Type": "application/json"}
TOO_LARGE = bodies.MAX_BODY_BYTES + 1


def messages(records):
    """Without the key's name, and the ids that the server made up."""
    return [re.sub(r" \((key 'api-key-1'|X-Request-Id 'req_\w+')\)", "", each.getMessage()) for each in records]


def client_without_a_model(secrets=("sk-SECRET",), **settings):
    app = create_app(AsyncLLMEngine(EngineConfig()), Keys(secrets, None), 30, ApiSettings(**settings))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost", headers=HEADERS)


def refusals(server):
    series = re.findall(r'^headway:refusals_total\{.*priority="(.*)",reason="(.*)"\} (.*)', metrics(server), re.M)
    return {(priority, reason): float(count) for priority, reason, count in series}


def metrics(server):
    return server.http.get("/metrics").text


def counted_since(before, server):
    return {labels: more for labels, count in refusals(server).items() if (more := count - before.get(labels, 0))}


def begin_upload(server, length, body=b""):
    connection = socket.create_connection(server.address, timeout=60)
    headers = "".join(f"{name}: {value}\r\n" for name, value in HEADERS.items())
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection
