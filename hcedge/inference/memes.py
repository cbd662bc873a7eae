"""The forms that a meme takes between the caller and the towers."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from hcedge.errors import InferenceError, InputError
from hcedge.inference.prediction import FailedPrediction
from hcedge.inputs.images import ImageSource, read_file
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

Pair = tuple[ImageSource, str | None]
Prepared = PreparedMeme | FailedPrediction
Meme = Pair | Prepared

BYTES_PER_BATCH = 16_000_000
"""A batch ends early once its undecoded images are this large."""
_UNCAPTIONED_PER_BATCH = 2


def prepare(preprocessor: Preprocessor, meme: Meme, **hooks: Any) -> Prepared:
    """Decode and tokenize a pair. A failure that concerns this meme alone becomes its result."""
    try:
        return preprocessor.prepare(*meme, **hooks) if isinstance(meme, tuple) else meme
    except (InputError, InferenceError) as error:
        return FailedPrediction(error)


def detach(preprocessor: Preprocessor, meme: Meme) -> Meme:
    """Take what the image holds now, because its owner may reuse the buffer or the file for the next pair.

    A pair that comes back holds only plain values, which another process can take. Any other is prepared at once.
    """
    if not isinstance(meme, tuple):
        return meme
    image, caption = meme
    if caption is None or type(caption) is str:
        if isinstance(image, bytes | bytearray):
            return bytes(image), caption
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.nbytes <= BYTES_PER_BATCH:
            return np.array(image), caption
        if isinstance(image, str | os.PathLike):
            try:
                return read_file(image, preprocessor.limits), caption
            except InputError as error:
                return FailedPrediction(error)
    return prepare(preprocessor, meme)


def sample_pairs() -> list[Pair]:
    """Return a meme with its caption and without, which between them use every graph."""
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).text((20, 90), "warming up", "black", font_size=40)
    return [(image, "warming up"), (image, None)]


def held_bytes(meme: Meme) -> int:
    """Return the size of a detached meme's image."""
    if isinstance(meme, tuple):
        return len(image) if isinstance(image := meme[0], bytes) else getattr(image, "nbytes", 0)
    return meme.pixels.nbytes if isinstance(meme, PreparedMeme) else 0


def share_of_batch(size: int, memes: Sequence[Meme]) -> float:
    """Return how much of a full batch these memes are, by their number or by their bytes."""
    return min(max(len(memes) / size, sum(map(held_bytes, memes)) / BYTES_PER_BATCH), 1)


def split_for_ocr(batch: Sequence[Meme]) -> list[Sequence[Meme]]:
    """Cut up a batch that needs OCR, whose cost varies widely, so that no core is left with a long one at the end."""
    if not any(isinstance(meme, tuple) and meme[1] is None for meme in batch):
        return [batch]
    return [batch[start : start + _UNCAPTIONED_PER_BATCH] for start in range(0, len(batch), _UNCAPTIONED_PER_BATCH)]


def detached_batches(preprocessor: Preprocessor, pairs: Iterable[Pair], size: int) -> Iterator[Sequence[Meme]]:
    """Read the pairs lazily, in batches. If `pairs` raises, the memes before the failure still come out first."""
    batch: list[Meme] = []
    held = 0
    try:
        for image, caption in pairs:
            batch.append(meme := detach(preprocessor, (image, caption)))
            held += held_bytes(meme)
            if len(batch) == size or held > BYTES_PER_BATCH:
                yield batch
                batch, held = [], 0
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
