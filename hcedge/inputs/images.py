"""From a file, bytes, PIL image or array to the upright RGB frames that a viewer sees."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pi_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from hcedge.arrays import Pixels
from hcedge.errors import InputError
from hcedge.inputs.animations import WatchedFile, sampled_frames
from hcedge.inputs.limits import Limits

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Pixels

# Raise this whenever a change here alters any pixel: cached training features are keyed by it.
DECODING_VERSION = 1

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "HEIF")
_MID_GREY = (128, 128, 128)  # white and black lettering both stay visible on it
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

if "HEIF" not in Image.OPEN:
    pi_heif.register_heif_opener(thumbnails=False)


def read_file(path: str | os.PathLike[str] | bytes, limits: Limits) -> bytes:
    """An image file's bytes, which may be what was given."""
    if isinstance(path, bytes):
        return path
    try:
        status = Path(path).stat()
        if stat.S_ISREG(status.st_mode):
            limits.check(file_megabytes=status.st_size / 1e6)
            return Path(path).read_bytes()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', error)}") from error
    raise InputError(f"cannot read {os.fspath(path)}: it is not a regular file")


def content_hash(path: Path | bytes, limits: Limits) -> str:
    return hashlib.sha256(read_file(path, limits)).hexdigest()[:32]


def is_image(path: Path) -> bool:
    """Whether `path` is meant as one image, by its name or else by its content."""
    if path.is_dir():
        return False
    with suppress(OSError):
        return path.suffix.lower() in Image.registered_extensions() or (
            path.is_file() and bool(Image.open(path, formats=_FORMATS))
        )
    return False


def frames(
    source: ImageSource, limits: Limits, windows: int = 1, enough: int | None = None
) -> Iterator[tuple[int, Image.Image]]:
    """The frames to score, in RGB, each with its number. One is valid until the next is asked for.

    `windows` is how many caption windows each frame will be paired with. A JPEG is decoded at a half, a quarter or an
    eighth of its size if that leaves `enough` pixels on each side.
    """
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray):
        raise TypeError(f"an image is a path, bytes, a PIL image or a uint8 array, not {type(source).__name__}")
    with _as_input_error():
        image = _open(source, limits)
        if 0 in image.size:
            raise InputError("the image has no pixels")
        limits.check(megapixels=image.width * image.height / 1e6)
        if enough and image is not source:
            image.draft(None, (enough, enough))
        position = image.tell()
        for number in sampled_frames(image, limits, windows):
            yield number, _as_seen(image)
        if image is source and image.tell() != position:
            image.seek(position)


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"not a readable image: hcedge reads {', '.join(_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is far past the limit of megapixels. Pillow says: {error}") from error
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files
        raise InputError(f"cannot decode the image: {error}") from error


def _open(source: ImageSource, limits: Limits) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3:
            raise InputError(f"an image array must be uint8 [height, width, 3], not {source.dtype} {source.shape}")
        limits.check(megapixels=source.size / 3e6)
        return Image.fromarray(source)
    data = read_file(source, limits) if isinstance(source, str | os.PathLike) else source
    limits.check(file_megabytes=len(data) / 1e6)
    file = WatchedFile(data)
    image = Image.open(file, formats=_FORMATS)
    if image.format == "GIF":
        file.watch(image, limits)
    return image


def _as_seen(image: Image.Image) -> Image.Image:
    image.load()
    turn = None
    with suppress(Exception):  # viewers ignore broken EXIF too
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _to_eight_bits(image)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, _MID_GREY)
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow's own conversion would clip to white."""
    if image.mode in ("I", "F"):
        raise InputError("signed and 32-bit samples have no agreed white level: save the image with 8 or 16 bits")
    if not image.mode.startswith("I;16"):
        return image
    samples = np.asarray(image)
    grey = Image.fromarray((samples >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return grey
