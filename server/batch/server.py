"""What a run needs of a server, wherever that is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes
    retry_after: str | None


class NoReplyError(Exception):
    """The connection couldn't be made, or broke."""


class Server(Protocol):
    concurrency: int  # enough open requests to keep it busy

    async def request(self, method: str, route: str, headers: Mapping[str, str], body: bytes) -> Reply: ...

    async def watch(self) -> None:
        """Runs beside the requests, and raises `HeadwayError` once the server is gone for good."""

    async def wait_until_back(self) -> None:
        """After a request failed, waits for a sign that another try could go better."""
