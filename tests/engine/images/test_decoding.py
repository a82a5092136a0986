"""Files as people save them, and the ways in which a request can carry one."""

import base64
import io
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from headway.engine.images import decoding, sources
from headway.engine.images.decoding import BadImageError, checked_size, decode, stored_pixels
from headway.engine.images.sources import ImageInput

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour, mode="RGB"):
    return Image.new(mode, (24, 16), colour)


def noise(size=(40, 24)):
    return Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1]))


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_that_declares(width, height):
    file = saved(plain(RED), "PNG")
    return file[:8] + png_chunk(b"IHDR", struct.pack(">II", width, height) + file[24:29]) + file[33:]


def jpeg_that_declares(width, height, *, progressive):
    file = saved(plain(RED), "JPEG", progressive=progressive)
    at = file.index(b"\xff\xc2" if progressive else b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        *((plain(RED), kind, {}, RED) for kind in FORMATS),
        (plain(RED), "JPEG", {"progressive": True}, RED),
        (plain((0, 255, 255, 0), "CMYK"), "JPEG", {}, RED),
        (plain(90, "L"), "JPEG", {}, (90, 90, 90)),
        (plain(1, "1"), "PNG", {}, WHITE),
        (plain(0x5A00, "I;16"), "PNG", {}, (90, 90, 90)),
        (plain(0x5A00, "I;16"), "PNG", {"transparency": 0x5A00}, WHITE),
        (plain((0, 0, 0, 0), "RGBA"), "PNG", {}, WHITE),
        (plain((255, 0, 0, 128), "RGBA"), "WEBP", {"lossless": True}, (255, 127, 127)),
        (plain((0, 128), "LA"), "PNG", {}, (127, 127, 127)),
        (plain(RED), "PNG", {"transparency": RED}, WHITE),
        (plain(RED, "P"), "PNG", {}, RED),
        (plain(RED, "P"), "PNG", {"transparency": bytes([128])}, (255, 127, 127)),
        (plain(RED, "P"), "GIF", {"transparency": 0}, WHITE),
        *(
            (plain(RED), kind, {"save_all": True, "append_images": [plain(BLUE)]}, RED)
            for kind in ("PNG", "WEBP", "GIF", "MPO")
        ),
        (plain(RED), "JPEG", {"exif": b"Exif\0\0nonsense"}, RED),
    ],
)
def test_file_looks_as_in_a_viewer(image, kind, options, colour):
    file = saved(image, kind, **options)
    assert checked_size(file) == (16, 24)
    np.testing.assert_allclose(np.asarray(decode(file)), np.full((16, 24, 3), colour), atol=3)


def test_png_with_huge_or_damaged_metadata_is_read():
    """Image editors write long histories, and printers' colour profiles are large."""
    file, huge = saved(noise(), "PNG"), zlib.compress(bytes(2 << 20))
    chunks = [png_chunk(kind, b"name\0\0" + huge) for kind in (b"iCCP", b"zTXt")]
    chunks += [png_chunk(b"iTXt", b"name\0\1\0\0\0" + huge), png_chunk(b"tEXt", b"name\0text")[:-4] + bytes(4)]
    for metadata in (*chunks, b"".join(chunks)):
        with_it = file[:33] + metadata + file[33:-12] + metadata + file[-12:]  # before and after the pixels
        assert (checked_size(with_it), decode(with_it).tobytes()) == ((24, 40), noise().tobytes())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_turns_the_image_and_its_size(kind):
    for orientation in range(10):
        (exif := Image.Exif())[274] = orientation
        file = saved(noise(), kind, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert decode(file).tobytes() == upright.tobytes()
        assert checked_size(file) == (upright.height, upright.width)
        assert decode(ImageInput(Image.open(io.BytesIO(file)), "").read()).tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        *((saved(plain(RED), kind), f"format is {kind}") for kind in ("BMP", "TIFF", "ICO", "PDF")),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "format is HEIC"),
        (b"\0\0\0\x18ftypavif\0\0\0\0", "format is AVIF"),
        (b'<?xml version="1.0"?>\n<svg/>', "format is SVG"),
        (b"<!DOCTYPE html><svg/>", "format is HTML"),
        (b"words", "format is unknown"),
        (b"", "file is empty"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_format_is_refused_by_name(file, reason):
    with pytest.raises(BadImageError, match=f"{reason}. Send PNG, JPEG, WebP or GIF"):
        checked_size(file)


@pytest.mark.parametrize("kind", FORMATS)
def test_truncated_file_is_refused(kind):
    file = saved(noise(), kind)
    for length in (20, len(file) // 2, len(file) - 40):
        with pytest.raises(BadImageError, match="damaged or truncated"):
            checked_size(file[:length])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_damaged_file_that_passes_the_check_decodes_to_the_same_size(kind):
    """Otherwise it would fail in the engine."""
    draws, whole, passed = random.Random(0), saved(noise(), kind), 0
    for _ in range(200):
        file = bytearray(whole)
        file[draws.randrange(draws.choice([len(file), 64]))] ^= 1 << draws.randrange(8)
        try:
            height, width = checked_size(bytes(file))
        except BadImageError:
            continue
        passed += 1
        assert np.asarray(decode(bytes(file))).shape == (height, width, 3)
    assert 0 < passed < 200


def test_limits_are_above_a_phones_photos_and_checked_before_decoding(monkeypatch):
    too_large = [png_that_declares(9000, 9000), png_that_declares(70_000, 1)]
    too_large += [
        jpeg_that_declares(17_000, 17_000, progressive=False),
        jpeg_that_declares(9000, 9000, progressive=True),
    ]
    largest = jpeg_that_declares(16_320, 12_240, progressive=False)
    scans = saved(plain(RED), "JPEG", progressive=True) + b"\xff\xda" * 1001
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert stored_pixels(largest) == 16_320 * 12_240
    for file in too_large:
        with pytest.raises(BadImageError, match="The limit is 67,108,864 pixels"):
            checked_size(file)
    with pytest.raises(BadImageError, match="more than 1000 scans"):
        checked_size(scans)
    with pytest.raises(BadImageError, match="larger than 64 MiB"):
        checked_size(bytes(decoding.MAX_FILE_BYTES + 1))


@pytest.mark.parametrize("size", [(40, 24), (41, 25), (43, 23)])
def test_largest_jpegs_are_decoded_at_half_their_size(monkeypatch, size):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 500)
    file, half = saved(noise(size), "JPEG"), tuple((side + 1) // 2 for side in size)
    assert decode(file).size == checked_size(file)[::-1] == half


@pytest.mark.parametrize("slice_characters", [7, 2**16])
def test_data_url_may_be_spelled_in_any_usual_way(monkeypatch, slice_characters):
    monkeypatch.setattr(sources, "SLICE_CHARACTERS", slice_characters)
    file = random.Random(0).randbytes(1000)
    text = base64.b64encode(file).decode()
    for url in (
        f"data:image/png;base64,{text}",
        f"DATA:text/plain;charset=utf-8;base64,{text.rstrip('=')}",
        f"data:image/png; base64;charset=utf-8, {text}",
        f"\n    data:image/png;base64,{text}\n",
        f"data:;base64,{base64.encodebytes(file).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(file).decode()}",
        f"data:;base64,{quote(text, safe='')}",
        f"data:image/png,{quote(file)}",
    ):
        assert ImageInput(url, "").read() == file
    assert ImageInput(text, "", is_base64=True).read() == file


@pytest.mark.parametrize(
    "source", ["data:;base64,AA!A", "data:;base64,AAAAA", "data:;base64,é\ud800AA", "data:", "", 4]
)
def test_bad_source_is_refused(source):
    with pytest.raises(BadImageError, match=r"base64|must be"):
        ImageInput(source, "").read()
