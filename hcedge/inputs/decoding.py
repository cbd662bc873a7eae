"""Opening an image file's bytes with the one decoder that its signature names, within the limits."""

import importlib
import io
import math
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from PIL import Image, ImageFile, UnidentifiedImageError

from hcedge.errors import InputError, install_command
from hcedge.inputs import jpeg
from hcedge.inputs.animations import is_animation
from hcedge.inputs.appearance import load_tiff
from hcedge.inputs.budget import PRICES, READ_COST, Budget
from hcedge.inputs.repairs import REPAIRS

SIGNATURE_BYTES = 64
STILL_MEGAPIXELS = 16  # the working size, which leaves a phone's photograph and a long screenshot as they are

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM....\0\0\0\0|BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....)+avi[fs])",
    "HEIF": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), code) for name, code in _SIGNATURES.items()), re.S)
_READS_PER_PAYMENT = 1000
_GIF_FRAME = b"\0\x21\xf9\4"  # The block that gives a frame its duration follows the end of another.
_BEFORE_PIXELS = ("exif", "gamma", "srgb", "icc_profile")  # Browsers ignore these chunks after a PNG's pixels.
_MARK_BYTES = 4  # Real pixels could match a shorter mark by chance.


def format_of(data: bytes) -> str | None:
    """Return Pillow's name for the format that `data` begins as, if hcedge reads that format."""
    match = _SIGNATURE.match(data, endpos=SIGNATURE_BYTES)
    return match.lastgroup if match else None


@contextmanager
def from_extra(module: str, extra: str, kind: str) -> Iterator[None]:
    """Make the absence of `module` this file's error. If one of its own imports fails, the install is broken."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        fault = f"the file is {kind}, which hcedge reads only with its `{extra}` extra"
        raise InputError(fault, code="missing_extra", remedy=f"To install that, {install_command(extra)}") from error


def open_image(data: bytes, budget: Budget, enough: int | None) -> Image.Image:
    """Decode a still image, or open an animation. Damage that costs no pixel is passed over, as browsers do."""
    kind = format_of(data)
    if kind is None:
        cause = f"hcedge reads {', '.join(_SIGNATURES)}, MP4 and WebM" if data else "the file is empty"
        raise InputError(f"not a readable image: {cause}")
    decode = partial(_decode, kind=kind, budget=budget, enough=enough)
    try:
        return decode(data)
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        if kind == "JPEG" and jpeg.lacks_end_marker(data):
            attempt = partial(jpeg.decode_without_end_marker, data, decode)
        elif kind in REPAIRS and (repaired := REPAIRS[kind](data)) != data:
            attempt = partial(decode, repaired)
        else:
            raise
    return attempt()  # The first attempt's pixels have been freed by now.


def _decode(data: bytes, *, kind: str, budget: Budget, enough: int | None) -> Image.Image:
    if kind == "GIF":  # Pillow would take seconds to count a million frames.
        budget.limits.check(decoded_frames=data.count(_GIF_FRAME))
    image = _read_header(_MeteredFile(data, budget), kind)
    budget.limits.check_size(*(full_size := image.size))
    megapixels, moves = image.width * image.height / 1e6, is_animation(image)
    pixel_price, byte_price = PRICES[kind]
    budget.limits.check_size(*image.size, in_clip=moves)
    budget.spend(byte_price * len(data) / 1e6 + (0 if moves else pixel_price * megapixels * _depth(image, data)))
    if kind == "TIFF":
        return load_tiff(image)
    if kind == "JPEG":
        jpeg.check_scans(data, megapixels, budget)
        factor = 2 ** max(math.ceil(math.log(megapixels / STILL_MEGAPIXELS, 4)), 0)
        working = min(full_size) // factor
        image.draft(None, (min(enough or working, working) or 1,) * 2)
        image.info["reduced"] = min(image.size) < working
    if kind == "PNG":
        _load_png(image)
    elif not moves:
        image.load()
    return image


def _depth(image: Image.Image, data: bytes) -> float:
    """How much more than 8-bit colour a still image holds, in the formats where that tells in time or memory."""
    if image.format == "PNG":
        return max(data[24] * {2: 3, 4: 2, 6: 4}.get(data[25], 1) / 32, 0.7)  # IHDR's bit depth and colour type
    return 1.5 if image.format in ("AVIF", "HEIF") and image.has_transparency_data else 1


def _load_png(image: ImageFile.ImageFile) -> None:
    """Pillow takes an early end of the compressed pixels for the real one, and leaves the other rows as they were.

    So the last two rows are marked beforehand. The last pass of an interlaced file writes one of them.
    """
    late = [key for key in _BEFORE_PIXELS if key not in image.info]
    size = len(Image.new(image.mode, (image.width, 1)).tobytes())
    mark = Image.frombytes(image.mode, (image.width, 1), random.Random(0).randbytes(size))
    rows = [(0, top, image.width, top + 1) for top in range(image.height)[-2:] if size >= _MARK_BYTES]
    image.load_prepare()
    for row in rows:
        image.im.paste(mark.im, row)
    image.load()
    if any(image.crop(row).tobytes() == mark.tobytes() for row in rows) and not ImageFile.LOAD_TRUNCATED_IMAGES:
        raise InputError("cannot decode the image: the PNG file is truncated, and part of the picture is missing")
    for key in late:
        image.info.pop(key, None)


def _read_header(file: io.BytesIO, kind: str) -> ImageFile.ImageFile:
    if kind == "HEIF":
        with from_extra("pillow_heif", "heic", "HEIC"):
            from pillow_heif import HeifImageFile  # libheif is loaded only by a process that meets such a file.
        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    if kind in ("WEBP", "AVIF"):  # Pillow would report a library that does not load as a fault of the file.
        importlib.import_module(f"PIL._{kind.lower()}")
    try:
        return Image.open(file, formats=[kind])
    except UnidentifiedImageError:
        file.seek(0)
        return Image.OPEN[kind][0](file, "")  # `Image.open` hides the cause, and the format's own class raises it.


class _MeteredFile(io.BytesIO):
    """Stops Pillow while it walks a file of millions of tiny chunks."""

    def __init__(self, data: bytes, budget: Budget) -> None:
        super().__init__(data)
        self._budget, self._reads = budget, 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads % _READS_PER_PAYMENT == 0:
            self._budget.spend(READ_COST * _READS_PER_PAYMENT)
        return io.BytesIO.read(self, size)
