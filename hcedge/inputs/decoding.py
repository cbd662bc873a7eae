"""Opening an image file's bytes with the one decoder that its signature names, within the limits."""

import io
import re
from functools import partial

from PIL import Image, UnidentifiedImageError

from hcedge.errors import InputError, install_command
from hcedge.inputs import jpeg
from hcedge.inputs.animations import is_animation
from hcedge.inputs.appearance import load_tiff
from hcedge.inputs.limits import Limits
from hcedge.inputs.repairs import REPAIRS

SIGNATURE_BYTES = 64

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
# Pillow walks a file's chunks and blocks in Python. An ordinary GIF at the limit of file_megabytes takes 1.5 million.
_MAX_READS = 2_000_000


def format_of(data: bytes) -> str | None:
    """Return Pillow's name for the format that `data` begins as, if hcedge reads that format."""
    match = _SIGNATURE.match(data, endpos=SIGNATURE_BYTES)
    return match.lastgroup if match else None


def missing_extra(kind: str, extra: str) -> InputError:
    fault = f"the file is {kind}, which hcedge reads only with its `{extra}` extra"
    return InputError(fault, code="missing_extra", remedy=f"To install that, {install_command(extra)}")


def open_image(data: bytes, limits: Limits, enough: int | None) -> Image.Image:
    """Decode a still image, or open an animation. Damage that costs no pixel is passed over, as browsers do."""
    kind = format_of(data)
    if kind is None:
        cause = f"hcedge reads {', '.join(_SIGNATURES)}, MP4 and WebM" if data else "the file is empty"
        raise InputError(f"not a readable image: {cause}")
    decode = partial(_decode, kind=kind, limits=limits, enough=enough)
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


def _decode(data: bytes, *, kind: str, limits: Limits, enough: int | None) -> Image.Image:
    image = _read_header(_WatchedFile(data), kind)
    limits.check_size(*(full_size := image.size))
    if kind == "JPEG":
        jpeg.check_scans(data, image.width * image.height / 1e6, limits)
        if enough:
            image.draft(None, (enough, enough))
    elif kind == "TIFF":
        return load_tiff(image)
    if not is_animation(image):
        had_exif = "exif" in image.info
        image.load()
        if not had_exif:  # Browsers ignore EXIF that follows a PNG's pixels.
            image.info.pop("exif", None)
    image.info["reduced"] = kind == "JPEG" and image.size != full_size
    return image


def _read_header(file: io.BytesIO, kind: str) -> Image.Image:
    if kind == "HEIF":
        try:
            from pillow_heif import HeifImageFile  # libheif is loaded only by a process that meets such a file.
        except ModuleNotFoundError as error:
            raise missing_extra("HEIC", "heic") from error
        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    try:
        return Image.open(file, formats=[kind])
    except UnidentifiedImageError:
        file.seek(0)
        return Image.OPEN[kind][0](file, "")  # `Image.open` hides the cause, and the format's own class raises it.


class _WatchedFile(io.BytesIO):
    """Stops Pillow while it walks a file of millions of tiny chunks."""

    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise InputError("the file is made of millions of tiny pieces, as no ordinary image is")
        return io.BytesIO.read(self, size)
