"""Turning a file, bytes, a PIL image or an array into the upright sRGB frames that a browser would show."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from hcedge.arrays import Pixels
from hcedge.errors import HcedgeError, InferenceError, InputError
from hcedge.inputs import animations, decoding, video
from hcedge.inputs.appearance import as_seen
from hcedge.inputs.budget import Budget
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.scenes import Clip, choose_frames

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Pixels

# Raise this whenever a change to decoding alters any pixel, because cached training features are keyed by it.
DECODING_VERSION = 3

_SUFFIXES_BEYOND_PILLOW = (".heic", ".heif", ".mp4", ".webm")
# These say that the path is wrong. Any other failure to read a file, such as too many open files, is the machine's.
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


def read_file(path: str | os.PathLike[str] | bytes, limits: Limits) -> bytes:
    """Return the bytes of an image file. Bytes are returned as they are."""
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
        fault = f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', error)}"
        if isinstance(error, OSError) and error.errno not in _BAD_PATH:
            raise InferenceError(fault) from error
        raise InputError(fault, code="missing_file") from error
    raise InputError(f"cannot read {os.fspath(path)}: it is not a regular file", code="missing_file")


def content_hash(path: Path | bytes, limits: Limits) -> str:
    return hashlib.sha256(read_file(path, limits)).hexdigest()[:32]


def is_image(path: Path) -> bool:
    """Tell whether `path` is meant as one image, by its name or else by its first bytes."""
    if path.is_dir():
        return False
    if path.suffix.lower() in (*Image.registered_extensions(), *_SUFFIXES_BEYOND_PILLOW):
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(decoding.SIGNATURE_BYTES)
            return bool(decoding.format_of(start) or video.container_of(start))
    return False


def frames(source: ImageSource, limits: Limits, enough: int | None = None) -> Iterator[Frame]:
    """Yield the frames that the tower scores."""
    return iter(decode(source, Budget(limits), enough).scored)


def decode(source: ImageSource, budget: Budget, enough: int | None = None) -> Clip:
    """Decode an upload once. A JPEG is decoded at a fraction of its size if `enough` pixels a side are left."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray):
        raise TypeError(f"an image is a path, bytes, a PIL image or a uint8 array, not {type(source).__name__}")
    with blame("decode the image"):
        if isinstance(source, Image.Image | np.ndarray):
            image = source if isinstance(source, Image.Image) else _from_array(source)
            budget.limits.check_size(*image.size)
        else:
            data = read_file(source, budget.limits) if isinstance(source, str | os.PathLike) else source
            budget.limits.check(file_megabytes=len(data) / 1e6)
            data = bytes(data)
            if container := video.container_of(data):
                return video.decode(data, container, budget)
            image = decoding.open_image(data, budget, enough)
        if animations.is_animation(image):
            return choose_frames(animations.play(image, budget, rewind=image is source), budget)
        reduced = image is not source and image.info.pop("reduced", False)
        return Clip([Frame(as_seen(image, decoding.STILL_MEGAPIXELS), reduced=reduced)])


def _from_array(array: Pixels) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise InputError(
            "an image array must be uint8, shaped [height, width] or [height, width, 1 to 4 channels], "
            f"not {array.dtype} {array.shape}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


@contextmanager
def blame(task: str) -> Iterator[None]:
    """Say whose fault a failure is. What one meme causes is that meme's error, so that it cannot end a whole job.

    Memes are decoded in memory, so an error from the operating system or from an import is never theirs.
    """
    try:
        yield
    except HcedgeError:
        raise
    except MemoryError as error:
        raise InferenceError(f"this machine has too little memory to {task}") from error
    except Image.DecompressionBombError as error:
        raise InputError("the image is far past the limit of megapixels", code="past_limit") from error
    except Exception as error:  # The decoders raise a dozen types on damaged files.
        if _is_the_machines(error):
            raise InferenceError(f"this machine failed to {task}: {error}") from error
        raise InputError(f"cannot {task}: {error}") from error


def _is_the_machines(error: BaseException) -> bool:
    if isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno):
        return True
    return error.__cause__ is not None and _is_the_machines(error.__cause__)
