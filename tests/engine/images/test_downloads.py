"""Fetching from allowed hosts. 127.0.0.1 is allowed here, and localhost stands for one that isn't."""

import gzip
import zlib

import pytest
from image_host import image_host

from headway.engine.images import decoding, downloads, sources
from headway.engine.images.downloads import Downloads
from headway.engine.images.sources import ImageInput
from headway.errors import InvalidRequestError

FILE = bytes(range(256)) * 2000


@pytest.fixture
def host():
    with image_host() as running:
        yield running


async def fetched(*urls, hosts=("127.0.0.1",), on_bytes=lambda _: None):
    images = [ImageInput(url, f"image[{number}]") for number, url in enumerate(urls)]
    await Downloads(hosts, on_bytes).fetch(images)
    return [image.read() for image in images]


async def refusal_of(*urls, **options):
    with pytest.raises(InvalidRequestError) as caught:
        await fetched(*urls, **options)
    assert "SECRET" not in str(caught.value)
    return str(caught.value)


def renamed(url):
    return url.replace("127.0.0.1", "localhost")


async def test_files_arrive_in_order_and_are_counted(host):
    files, sizes = [FILE + bytes([number]) for number in range(9)], []
    urls = [host.add(f"/{number}", file) for number, file in enumerate(files)]
    assert await fetched(*urls, on_bytes=sizes.append) == files
    assert sum(sizes) == sum(map(len, files))


async def test_signed_url_is_sent_as_it_is_and_any_other_is_quoted(host):
    assert await fetched(host.add("/a%7Eb?key=x%2Fy%3D&n=1+2", FILE)) == [FILE]
    assert await fetched(host.add("/caf%C3%A9%20a", FILE).replace("%C3%A9%20", "é ")) == [FILE]


async def test_nothing_is_fetched_unless_every_url_is_allowed(host):
    url = host.add("/a?key=SECRET", FILE)
    for other in (
        renamed(url),
        renamed(url).replace("//", "//127.0.0.1@"),
        renamed(url).replace("//", "//127.0.0.1\\@"),
    ):
        assert "image[1]" in await refusal_of(url, other)
    assert "--allowed-media-domains" in await refusal_of(url, hosts=())
    assert "'localhost', which is not among" in await refusal_of(renamed(url))
    assert host.seen == []


async def test_only_http_is_fetched(host, tmp_path):
    (file := tmp_path / "SECRET.png").write_bytes(FILE)
    for url in (file.as_uri(), str(file), host.add("/a").replace("http", "ftp")):
        assert "doesn't begin with http" in await refusal_of(url)
        assert "redirects to a URL that" in await refusal_of(host.add("/b", status=302, Location=file.as_uri()))
    assert "malformed" in await refusal_of("http://[SECRET")
    assert "more than 16384 characters" in await refusal_of("A" * 20_000)


async def test_each_redirect_is_checked(host):
    target = renamed(host.add("/file?SECRET", FILE))
    host.add("/second", status=307, Location=target)
    url = host.add("/first", status=301, Location="second")
    assert "redirects to a URL that has the host 'localhost'" in await refusal_of(url)
    assert [path for path, _ in host.seen] == ["/first", "/second"]
    assert await fetched(url, hosts=("127.0.0.1", "localhost")) == [FILE]
    assert "more than 5 times" in await refusal_of(host.add("/loop", status=302, Location="/loop"))


async def test_no_credentials_reach_a_host_that_they_are_not_for(host, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login me password SECRET")
    monkeypatch.setenv("NETRC", str(netrc))
    url = host.add("/first", status=302, Location=renamed(host.add("/file", FILE)), Set_Cookie="a=SECRET")
    with image_host() as proxy:
        monkeypatch.setenv("http_proxy", proxy.add(""))
        monkeypatch.setenv("no_proxy", "")
        assert await fetched(url.replace("//", "//own:word@"), hosts=("127.0.0.1", "localhost")) == [FILE]
    assert proxy.seen == []
    assert [headers.keys() & {"Authorization", "Cookie"} for _, headers in host.seen] == [{"Authorization"}, set()]


async def test_size_is_limited_however_the_file_is_sent(host, monkeypatch):
    urls = [
        host.add("/undeclared", FILE),
        host.add("/gzip", gzip.compress(FILE), Content_Encoding="gzip"),
        host.add("/deflate", zlib.compress(FILE), Content_Encoding="deflate"),
    ]
    assert await fetched(*urls) == [FILE] * 3
    assert "file is larger" in await refusal_of(host.add("/declared", None, Content_Length=str(2**30)))
    assert "only gzip and deflate" in await refusal_of(host.add("/br", FILE, Content_Encoding="br"))
    monkeypatch.setattr(sources, "MAX_REQUEST_BYTES", 2 * len(FILE))
    assert "together" in await refusal_of(*urls)
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", len(FILE) - 1)
    for url in urls:
        assert "file is larger" in await refusal_of(url)


@pytest.mark.parametrize("limit", ["MAX_IMAGE_S", "MAX_REQUEST_S"])
async def test_time_is_limited(host, monkeypatch, limit):
    monkeypatch.setattr(downloads, limit, 0.05)
    assert "took more than 0.05 seconds" in await refusal_of(host.add("/never?SECRET", None))


async def test_failure_is_named_without_the_url(host):
    assert "the status 403" in await refusal_of(host.add("/a?SECRET", status=403))
    assert "couldn't be fetched" in await refusal_of(host.add("/cut?SECRET", b"abc", Content_Length="9"))
    assert "couldn't be fetched" in await refusal_of(host.add("/b?SECRET", b"abc", Content_Encoding="gzip"))
