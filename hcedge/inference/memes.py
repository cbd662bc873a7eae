"""A meme as the caller gives it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from hcedge.errors import InferenceError, InputError
from hcedge.inference.prediction import FailedPrediction
from hcedge.inputs.images import ImageSource, read_file
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

Pair = tuple[ImageSource, str | None]
Prepared = PreparedMeme | FailedPrediction | Exception
"""A meme for the towers, its failure, or the exception that its caller gets for a wrong argument."""

_MOST_PIXELS_COPIED = 16_000_000


class Upload(NamedTuple):
    image: ImageSource
    caption: str | None
    further_captions: Sequence[str] = ()


def prepare(preprocessor: Preprocessor, upload: Upload, **callbacks: Any) -> Prepared:
    """Decode and tokenize one upload. Whatever goes wrong concerns that upload alone, so it is returned."""
    try:
        return preprocessor.prepare(*upload, **callbacks)
    except (InputError, InferenceError) as error:
        return FailedPrediction(error)
    except Exception as error:
        return error


def detach(image: ImageSource, limits: Limits) -> tuple[ImageSource, int] | None:
    """Copy what the image holds now, because its owner may reuse the buffer or the file. Also return the copy's bytes.

    The result is None for an image that cannot be copied whole and cheaply, or cannot be read.
    """
    with suppress(Exception):  # Scoring the original reports the cause.
        if isinstance(image, str | os.PathLike | bytes | bytearray | memoryview):
            data = read_file(image, limits) if isinstance(image, str | os.PathLike) else bytes(image)
            return data, len(data)
        if isinstance(image, np.ndarray):
            return (image.copy(), image.nbytes) if image.size <= 4 * _MOST_PIXELS_COPIED else None
        if not getattr(image, "is_animated", False) and image.width * image.height <= _MOST_PIXELS_COPIED:
            copy = image.copy()
            copy.format = image.format  # Whether an orientation applies depends on the format.
            return copy, 4 * image.width * image.height
    return None


def sample_pairs() -> list[Pair]:
    """Return a meme with its caption and without, which between them use every graph."""
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).text((20, 90), "warming up", "black", font_size=40)
    return [(image, "warming up"), (image, None)]
