"""Random projections that are the same on every machine and in every release, because their signs are stored."""

import hashlib
from functools import cache

import numpy as np

from hcedge.arrays import Floats

CODE_BITS = 256


def code(projections: Floats) -> bytes:
    """Return a SimHash. The share of bits in which two differ estimates the angle between what was projected."""
    return np.packbits(projections > 0).tobytes()


@cache
def random_signs(rows: int, columns: int) -> Floats:
    """A fixed matrix of -1 and 1. It comes from a hash function, because NumPy's random streams may change."""
    return signs(hashlib.shake_128(b"hcedge known memes").digest(rows * columns // 8), columns)


def signs(bits: bytes, columns: int = CODE_BITS) -> Floats:
    """Read bits as rows of -1 and 1."""
    return np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(-1, columns).astype(np.float32) * 2 - 1
