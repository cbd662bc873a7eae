"""Choosing which frames of an animation to score, at a bounded cost."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import Image

from hcedge.arrays import Floats
from hcedge.inputs.limits import Limits

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # Viewers show only the first page of the others.
# Browsers show a frame that states a duration of at most 10 ms for 100 ms.
_IGNORED_MILLISECONDS, _DEFAULT_MILLISECONDS = 10, 100


def is_animation(image: Image.Image) -> bool:
    return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def sampled_frames(image: Image.Image, limits: Limits) -> Iterator[tuple[int, Image.Image]]:
    """Yield the frames to score with their numbers. The limits are checked before each frame is decoded."""
    if not is_animation(image):
        yield 0, image
        return
    durations: list[float] = []
    with suppress(EOFError):
        while True:
            image.seek(len(durations))
            limits.check_size(*image.size)  # A GIF's later frames can enlarge it.
            count = len(durations) + 1
            limits.check(decoded_frames=count, decoded_megapixels=count * image.width * image.height / 1e6)
            image.load()
            stated = image.info.get("duration", 0)
            durations.append(stated if stated > _IGNORED_MILLISECONDS else _DEFAULT_MILLISECONDS)
    for number in spread_frames(np.array(durations, float), limits.frames):
        image.seek(number)
        yield number, image


def spread_frames(durations: Floats, count: int) -> list[int]:
    """Choose the first frame, which previews show, and `count - 1` more at even steps of the running time.

    A frame that is on screen for several steps gives up its spare turns to the frames not yet taken.
    """
    waiting = durations.copy()
    waiting[0] = 0
    while (wanted := count - np.count_nonzero(waiting == 0)) > 0 and waiting.any():
        moments = (np.arange(wanted) + 0.5) / wanted * waiting.sum()
        waiting[np.searchsorted(waiting.cumsum(), moments)] = 0
    return [int(number) for number in np.flatnonzero(waiting == 0)]
