"""What Pillow does not tell about a JPEG: how many scans it has, and whether a file with no end marker is whole."""

import itertools
import re
import zlib
from collections.abc import Callable, Iterator

from PIL import Image

from hcedge.errors import InputError
from hcedge.inputs.budget import SCAN_COST, Budget

_START_OF_SCAN, _END_OF_IMAGE, _FIRST_RESTART = 0xDA, 0xD9, 0xD0
_RESTART_MARKERS = 8
_COEFFICIENTS = 64
_MAX_SEGMENTS = 100_000
_CHEAP_MEGAPIXELS = 20  # Scans of no more than this in all are not worth counting exactly.
_HELD_COST = 8  # With several scans, the decoder holds every coefficient of the image in memory.
_ARITHMETIC, _ARITHMETIC_SLOWNESS = frozenset(range(0xC9, 0xCC)), 40  # Such a file can pack a busy block into a bit.
# Any marker but those that stand alone: a stuffed zero, TEM, the restart markers, the start of the image and padding.
_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def check_scans(data: bytes, megapixels: float, budget: Budget) -> None:
    """Pay for the file's scans. A scan can take ten bytes, and the decoder visits every block for each one."""
    if megapixels * (scans := data.count(b"\xff\xda")) <= _CHEAP_MEGAPIXELS and scans <= budget.limits.scans:
        return
    # That quick count includes the same bytes in thumbnails, metadata and the video of a motion photo.
    markers = [marker for marker, _ in _segments(data)]
    scans = markers.count(_START_OF_SCAN)
    budget.limits.check(scans=scans, scanned_megapixels=scans * megapixels)
    slowness = 1 if _ARITHMETIC.isdisjoint(markers) else _ARITHMETIC_SLOWNESS
    budget.spend(SCAN_COST * scans * megapixels * slowness + _HELD_COST * megapixels * (scans > 1))


def lacks_end_marker(data: bytes) -> bool:
    return all(marker != _END_OF_IMAGE for marker, _ in _segments(data))


def decode_without_end_marker(data: bytes, decode: Callable[[bytes], Image.Image]) -> Image.Image:
    """Decode the file if the marker is all that it lacks.

    libjpeg makes up the pixels of a file that ends early, and Pillow drops its warning. So the file is decoded twice,
    with different filler after it. If the pixels are the same both times, the decoder needed none of the filler.
    """
    truncated = InputError("cannot decode the image: the JPEG file is truncated, and part of the picture is missing")
    # The last byte of a scan's header holds the bit that it refines down to, and the two before it the coefficients.
    scans = [body for marker, body in _segments(data) if marker == _START_OF_SCAN and len(body) > 3]
    finished = sum(body[0] * (body[-2] - body[-3] + 1) for body in scans if body[-1] & 0x0F == 0)
    data = data.removesuffix(b"\xff")
    try:
        checksum = zlib.crc32(decode(data + _filler(b"\x5a\x13\xc6", first_restart=0)).tobytes())
        image = decode(data + _filler(b"\xa5\xec\x39", first_restart=4))
    except (OSError, SyntaxError) as error:
        raise truncated from error
    if finished < _COEFFICIENTS * len(image.getbands()) or zlib.crc32(image.tobytes()) != checksum:
        raise truncated
    return image


def _filler(pattern: bytes, first_restart: int) -> bytes:
    """Build scan data and an end marker. The restart markers let a file that is cut at one of them go on too."""
    restarts = (_FIRST_RESTART + (first_restart + step) % _RESTART_MARKERS for step in range(_RESTART_MARKERS))
    return b"".join(pattern * 32 + bytes([0xFF, marker]) for marker in (*restarts, _END_OF_IMAGE))


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each marker with its segment's body, up to the end of the first image."""
    position = 0
    for count in itertools.count():
        if not (match := _SEGMENT.search(data, position)):
            return
        if count > _MAX_SEGMENTS:
            raise InputError(f"the JPEG has over {_MAX_SEGMENTS} segments, past the limit", code="past_limit")
        marker, start = match[0][1], match.end()
        position = start + int.from_bytes(data[start : start + 2], "big")
        yield marker, data[start + 2 : position]
        if marker == _END_OF_IMAGE:
            return
