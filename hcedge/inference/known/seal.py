"""Proving that nothing was added to an allowed picture, without keeping the picture.

A seal starts with a hash of the pixels, which any copy in another form must have. Only a JPEG may differ from them.
For that, the picture is measured in blocks at its own resolution, on the grid that JPEG uses.

Each measurement gets a tolerance t, which is what saving as a JPEG does to it. A seal holds the measurements'
hash, and their remainders modulo 2t + 1. The remainders correct any error up to t, so a copy gives the same hash only
if every single block is within its tolerance. This is the fuzzy commitment of Juels and Wattenberg.
"""

import hashlib
import io
import zlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

_Levels = NDArray[np.int16]

_BLOCK = 8
_HASH_BYTES = 32
_QUALITIES = (75, 90)
_LONGEST_JPEG_SIDE = 65_500
_TOLERANCES = (2, 15)  # The least and the most, in levels of 255.


def seal(image: Image.Image) -> bytes | None:
    if max(image.size) > _LONGEST_JPEG_SIDE:
        return None
    values, opaque = _measure(image), image.convert("RGB")
    errors = np.abs([_measure(_saved_again(opaque, quality)) for quality in _QUALITIES] - _measure(opaque)).max(axis=0)
    tolerances = (errors + 1).clip(*_TOLERANCES)
    packed = zlib.compress(np.array([tolerances, values % (2 * tolerances + 1)], np.uint8).tobytes())
    return _hash(image, np.asarray(image)) + _hash(image, values) + packed


def is_intact(sealed: bytes, image: Image.Image, *, is_jpeg: bool) -> bool:
    if sealed.startswith(_hash(image, np.asarray(image))):
        return True
    tolerances, remainders = unpack(sealed)
    if not is_jpeg or len(values := _measure(image)) != len(remainders):
        return False
    corrections = (remainders - values + tolerances) % (2 * tolerances + 1) - tolerances
    return sealed.startswith(_hash(image, values + corrections), _HASH_BYTES)


def unpack(sealed: bytes) -> _Levels:
    """Return a row of tolerances and a row of remainders."""
    return np.frombuffer(zlib.decompress(sealed[2 * _HASH_BYTES :]), np.uint8).reshape(2, -1).astype(np.int16)


def _measure(image: Image.Image) -> _Levels:
    """Measure brightness, colour, opacity and texture. Texture shows lettering whose light and dark parts cancel."""
    grey, blocks = image.convert("L"), image.reduce(_BLOCK).convert("RGBA")
    texture = ImageChops.difference(grey, grey.filter(ImageFilter.BoxBlur(1))).reduce(_BLOCK)
    parts = (blocks.convert("RGB").convert("YCbCr"), blocks.getchannel("A"), texture)
    return np.dstack([np.asarray(part, np.int16) for part in parts]).ravel()


def _saved_again(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def _hash(image: Image.Image, values: NDArray[np.integer]) -> bytes:
    return hashlib.sha256(str(image.size).encode() + values.astype(np.uint8).tobytes()).digest()
