"""Reads PNG, JPEG, WebP and GIF files as a viewer would show them, within limits that are checked before decoding."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from headway.turns import give_way

MAX_FILE_BYTES = 64 << 20
MAX_PIXELS = 2**26  # a phone's 64 megapixels
MAX_JPEG_PIXELS = 4 * MAX_PIXELS  # and its 200. Beyond MAX_PIXELS, a JPEG is decoded at half its width and height
MAX_SIDE = 65_535
MAX_JPEG_SCANS = 1000  # each takes a pass over the whole image. Encoders write about ten
READ_BYTES = 2**14  # a millisecond or so of decoding
SEARCHED_BYTES = 2**19

# Not `Image.open`, whose own limit on pixels is a global setting. JPEG's reader also takes an MPO's first picture.
READERS: dict[bytes, type[ImageFile.ImageFile]] = {
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
}
OTHER_FORMATS = {
    rb"....ftypavi[fs]": "AVIF",
    rb"....ftyp(he[iv][cxms]|m[is]f1)": "HEIC",
    rb"II[*+]\0|MM\0[*+]": "TIFF",
    rb"BM": "BMP",
    rb"\0\0\x01\0": "ICO",
    rb"8BPS": "PSD",
    rb"\xff\x0a|....JXL ": "JPEG XL",
    rb"....jP  |\xff\x4f\xff\x51": "JPEG 2000",
    rb"P[1-7]\s": "Netpbm",
    rb"%PDF": "PDF",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype html|html))": "HTML",
    rb"(\xef\xbb\xbf)?\s*(<.*)?<svg": "SVG",
}
# Pillow refuses a PNG if one of these inflates to more than 1 MiB, or has a wrong checksum. Viewers show it.
PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
PNG_SIGNATURE_BYTES, PNG_CHUNK_FRAME_BYTES = 8, 12  # a chunk's length and type come before its data, its checksum after
SUPPORTED = "PNG, JPEG, WebP or GIF"
# By EXIF's number for an orientation, what puts the image upright.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)


class BadImageError(ValueError):
    """An image can't be used. The text says why, as the end of a sentence that names the image."""


class Size(NamedTuple):
    height: int
    width: int


def stored_pixels(file: bytes) -> int:
    """How many pixels the file's header declares. Nothing is decoded."""
    with reading():
        image = _open(file)
        return image.width * image.height


def checked_size(file: bytes) -> Size:
    """The size of what `decode` gives. It proves that the file is whole, in the cheapest way."""
    with reading():
        image = _open(file)
        width, height = (-(-side // _reduction(image)) for side in image.size)
        image.draft(None, (1, 1))
        image.decodermaxblock = READ_BYTES
        image.load()
        return Size(width, height) if _orientation(image) in SIDEWAYS else Size(height, width)


def decode(file: bytes) -> Image.Image:
    """The file's first frame: upright, over white, and in 8-bit RGB."""
    with reading():
        image = _open(file)
        if (reduction := _reduction(image)) > 1:
            image.draft(None, (image.width // reduction, image.height // reduction))
        image.load()
        return as_shown(image)


def as_shown(image: Image.Image) -> Image.Image:
    turn = TURNS.get(_orientation(image))
    if image.mode.startswith("I;16"):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def check_size(width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    if not (0 < width * height <= max_pixels and max(width, height) <= MAX_SIDE):
        raise BadImageError(
            f"it has {width} x {height} pixels. The limit is {MAX_PIXELS:,} pixels ({MAX_JPEG_PIXELS:,} for a baseline "
            f"JPEG), and from 1 to {MAX_SIDE:,} on a side"
        )


def check_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise BadImageError(f"its file is larger than {MAX_FILE_BYTES >> 20} MiB")


class _GivingWay(io.BytesIO):
    """A decoder reads its file piece by piece, which is where it can pause for better work."""

    def read(self, size: int | None = -1) -> bytes:
        give_way()
        return super().read(size)


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImageError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # damaged files raise all sorts
        raise BadImageError("its file is damaged or truncated") from error


def _open(file: bytes) -> ImageFile.ImageFile:
    """The first bytes tell the format, since clients often give a wrong MIME type."""
    check_file_size(len(file))
    start = file[:1024]
    reader = next((each for magic, each in READERS.items() if re.match(magic, start, re.DOTALL)), None)
    if not reader:
        name = next((each for magic, each in OTHER_FORMATS.items() if re.match(magic, start, re.DOTALL)), None)
        problem = f"its format is {name}" if name else "its format is unknown" if file else "its file is empty"
        raise BadImageError(f"{problem}. Send {SUPPORTED}")
    image = reader(_GivingWay(_without_metadata(file) if reader is PngImagePlugin.PngImageFile else file))
    # Even at half its size, a progressive JPEG is held in memory whole.
    can_be_reduced = image.format == "JPEG" and not image.info.get("progressive")
    check_size(*image.size, MAX_JPEG_PIXELS if can_be_reduced else MAX_PIXELS)
    if image.info.get("progressive") and _count_scans(file) > MAX_JPEG_SCANS:
        raise BadImageError(f"it is a progressive JPEG of more than {MAX_JPEG_SCANS} scans")
    return image


def _without_metadata(png: bytes) -> bytes:
    kept, start, chunk = [], 0, PNG_SIGNATURE_BYTES
    while (kind := png[chunk + 4 : chunk + 8]).isalpha() and kind != b"IEND":
        give_way()
        end = chunk + PNG_CHUNK_FRAME_BYTES + int.from_bytes(png[chunk : chunk + 4])
        if kind in PNG_METADATA:
            kept += [png[start:chunk]] if start < chunk else []
            start = end
        chunk = end
    return b"".join([*kept, png[start:]])


def _count_scans(file: bytes) -> int:
    count = 0
    for start in range(0, len(file), SEARCHED_BYTES):
        give_way()
        count += file.count(b"\xff\xda", start, start + SEARCHED_BYTES + 1)
    return count


def _reduction(image: Image.Image) -> int:
    return 2 if image.width * image.height > MAX_PIXELS else 1


def _orientation(image: Image.Image) -> int:
    """Viewers ignore EXIF data that they can't read."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit grey, and leave it nearly all white."""
    levels = np.asarray(grey)
    high_bytes = (levels >> 8).astype(np.uint8)
    if "transparency" in grey.info:
        high_bytes[levels == grey.info["transparency"]] = 255
    return Image.fromarray(high_bytes)
