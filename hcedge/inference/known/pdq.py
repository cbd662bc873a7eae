"""PDQ, the perceptual hash that moderation teams exchange. Meta's own implementation computes it."""

import math
from types import ModuleType

import numpy as np
from PIL import Image

from hcedge.arrays import Floats, Pixels
from hcedge.errors import needs_extra

# PDQ's authors recommend these two limits.
MOST_BITS_CHANGED = 31
_LEAST_QUALITY = 50

_LONGEST_SIDE = 2048  # This bounds the memory. PDQ itself goes on to shrink the picture to 64 pixels.


def library() -> ModuleType:
    with needs_extra("pdq", "A list of PDQ hashes"):
        import pdqhash
    module: ModuleType = pdqhash
    return module


def compute(image: Image.Image) -> str | None:
    """Return the hash in hexadecimal, or None if the picture is too plain to have one."""
    bits, quality = library().compute(_pixels(image))
    return np.packbits(bits).tobytes().hex() if quality >= _LEAST_QUALITY else None


def orientations(image: Image.Image) -> list[Floats]:
    """Return the hashes of the picture's eight turned and mirrored forms, as rows of -1 and 1."""
    hashes, quality = library().compute_dihedral(_pixels(image))
    return [2 * bits.astype(np.float32) - 1 for bits in hashes] if quality >= _LEAST_QUALITY else []


def _pixels(image: Image.Image) -> Pixels:
    return np.array(image.reduce(math.ceil(max(image.size) / _LONGEST_SIDE)))
