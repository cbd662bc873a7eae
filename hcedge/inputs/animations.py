"""Choosing which frames of an animation to score, at a bounded cost."""

import io
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from hcedge.arrays import Floats
from hcedge.inputs.limits import Limits

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # viewers show only the first page of the others


class WatchedFile(io.BytesIO):
    """Stops Pillow at the frame limit. It counts a GIF's frames by walking them, and there may be millions."""

    _image: "weakref.ref[Image.Image] | None" = None

    def watch(self, image: Image.Image, limits: Limits) -> None:
        self._image, self._limits = weakref.ref(image), limits

    def read(self, size: int | None = -1) -> bytes:
        if self._image and (image := self._image()):
            self._limits.check(decoded_frames=image.tell())
        return super().read(size)


def sampled_frames(image: Image.Image, limits: Limits, windows: int) -> Iterator[int]:
    """Move `image` to each frame to score, and give its number. Every limit is checked before any decoding."""
    if image.format not in _ANIMATED_FORMATS or not getattr(image, "is_animated", False):
        limits.check(views=windows)
        yield 0
        return
    count: int = image.n_frames  # type: ignore[attr-defined]
    limits.check(decoded_frames=count, views=min(count, limits.frames) * windows)

    def visit(numbers: Iterable[int]) -> Iterator[int]:
        for number in numbers:
            image.seek(number)
            megapixels = image.width * image.height / 1e6  # a GIF's later frames can enlarge it
            limits.check(megapixels=megapixels, decoded_megapixels=count * megapixels)
            image.load()
            yield number

    durations = np.ones(count)
    for number in visit(range(count) if count > limits.frames else ()):
        stated = image.info.get("duration", 0)
        durations[number] = stated if stated > 10 else 100  # as browsers play them
    yield from visit(_spread(durations, limits.frames))


def _spread(durations: Floats, count: int) -> list[int]:
    """The first frame, which previews show, and `count - 1` more at even steps of the running time.

    A frame that is on screen for several steps gives up its spare turns to the frames not yet taken.
    """
    waiting = durations.copy()
    waiting[0] = 0
    while (wanted := count - np.count_nonzero(waiting == 0)) > 0 and waiting.any():
        moments = (np.arange(wanted) + 0.5) / wanted * waiting.sum()
        waiting[np.searchsorted(waiting.cumsum(), moments)] = 0
    return [int(number) for number in np.flatnonzero(waiting == 0)]
