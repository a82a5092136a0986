"""Fetches the images that a request names by URL, and only from the hosts of --allowed-media-domains.

A URL may hold a secret, so no message has more of it than its host.
"""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence

import aiohttp
from yarl import URL

from headway.engine.images.decoding import BadImageError, check_file_size
from headway.engine.images.sources import ImageInput, check_request_bytes
from headway.errors import InvalidRequestError

MAX_IMAGE_S, MAX_REQUEST_S = 20, 60
MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 2**14
MAX_PARALLEL = 4  # for one request
PIECE_BYTES = 2**17
REDIRECTS = (301, 302, 303, 307, 308)
ZLIB_ENCODINGS = ("gzip", "x-gzip", "deflate")
HEADERS = {
    "User-Agent": "Headway",
    "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}
ENCODED_URL = re.compile(r"[\w.~:/?#\[\]@!$&'()*+,;=%-]*", re.ASCII)


class Downloads:
    """Those of one request. `on_bytes` learns of each piece that is kept, so that the queue can count it."""

    def __init__(self, hosts: Collection[str], on_bytes: Callable[[int], None]) -> None:
        self._hosts = hosts
        self._on_bytes = on_bytes
        self._size_bytes = 0

    async def fetch(self, images: Sequence[ImageInput]) -> None:
        """Gives each its file. Nothing is fetched unless every URL is allowed."""
        urls = []
        for image in images:
            with image.blamed():
                urls.append(self._allowed(image.remote_url or "", None))
        pending = zip(images, urls, strict=True)
        # No proxies or passwords from the environment, and no cookies from one host's answer to the next.
        session = aiohttp.ClientSession(
            headers=HEADERS, trust_env=False, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
        )
        try:
            async with session, asyncio.timeout(MAX_REQUEST_S), asyncio.TaskGroup() as tasks:
                for _ in range(MAX_PARALLEL):
                    tasks.create_task(self._fetch_each(session, pending))
        except TimeoutError:
            problem = f"Fetching the request's images took more than {MAX_REQUEST_S} seconds."
            raise InvalidRequestError(problem, "messages") from None
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _fetch_each(self, session: aiohttp.ClientSession, pending: Iterator[tuple[ImageInput, URL]]) -> None:
        for image, url in pending:
            with image.blamed():
                try:
                    async with asyncio.timeout(MAX_IMAGE_S):
                        image.source = await self._file_at(session, url)
                except TimeoutError:
                    raise BadImageError(f"fetching it took more than {MAX_IMAGE_S} seconds") from None
                except (BadImageError, InvalidRequestError):
                    raise
                except (aiohttp.ClientError, OSError, ValueError, zlib.error) as error:
                    raise BadImageError(f"it couldn't be fetched ({type(error).__name__})") from None

    async def _file_at(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._body_of(response)
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    raise BadImageError(f"the host {url.raw_host} answered with the status {response.status}")
                url = self._allowed(response.headers["Location"], url)
        raise BadImageError(f"its URL redirects more than {MAX_REDIRECTS} times")

    async def _body_of(self, response: aiohttp.ClientResponse) -> bytes:
        check_file_size(response.content_length or 0)
        pieces, size_bytes = [], 0
        async for piece in _pieces_of(response):
            size_bytes, self._size_bytes = size_bytes + len(piece), self._size_bytes + len(piece)
            check_file_size(size_bytes)
            check_request_bytes(self._size_bytes)
            self._on_bytes(len(piece))
            pieces.append(piece)
        return await asyncio.to_thread(b"".join, pieces)

    def _allowed(self, text: str, redirected_from: URL | None) -> URL:
        """The very object that is checked is then fetched, so no two parsers can disagree about its host."""
        subject = "it redirects to a URL that" if redirected_from else "its URL"
        if len(text) > MAX_URL_CHARACTERS:
            raise BadImageError(f"{subject} is no data: URL, and has more than {MAX_URL_CHARACTERS} characters")
        try:
            url = URL(text, encoded=bool(ENCODED_URL.fullmatch(text)))  # other quoting would spoil a signature
            url = redirected_from.join(url) if redirected_from else url
            host = (url.raw_host or "").lower().removesuffix(".")
        except ValueError:
            raise BadImageError(f"{subject} is malformed") from None
        if url.scheme not in ("http", "https"):
            raise BadImageError(f"{subject} doesn't begin with http:// or https://. A data: URL works too")
        if host not in self._hosts:
            raise BadImageError(
                f"{subject} has the host {host!a:.100}, which is not among the server's --allowed-media-domains. "
                "Send the image as a data: URL"
            )
        return url


async def _pieces_of(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """A host may compress a file unasked. It is inflated in small pieces, since it can grow a thousandfold."""
    encoding = response.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity", *ZLIB_ENCODINGS):
        raise BadImageError(f"its host compressed it as {encoding!a:.40}, though only gzip and deflate are read")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in ZLIB_ENCODINGS else None  # with either header
    async for piece in response.content.iter_chunked(PIECE_BYTES):
        if not inflater:
            yield piece
            continue
        while not inflater.eof and (inflated := inflater.decompress(piece, PIECE_BYTES)):
            yield inflated
            piece = inflater.unconsumed_tail
            await asyncio.sleep(0)
