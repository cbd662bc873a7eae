"""What is compared when memes are matched. All of it comes from work that scoring a meme does anyway."""

import hashlib
from dataclasses import dataclass
from functools import cache

import numpy as np
import regex
from PIL import Image

from hcedge.arrays import Floats, Pixels
from hcedge.bundle.baseline import unit_length

CODE_BITS = 256

_REGIONS_PER_SIDE = 7
_CELLS_PER_REGION_SIDE = 8
_PROJECTIONS_PER_REGION = 16
SKETCH_SHAPE = (_REGIONS_PER_SIDE**2, _PROJECTIONS_PER_REGION)

_PUNCTUATION = regex.compile(r"[^\p{Letter}\p{Mark}\p{Number}\p{Other_Symbol}\s]+")  # Emoji are "other symbols".


class Caption:
    """A cleaned caption, in the forms that survive OCR's mistakes with spaces, punctuation and line order.

    `read` says whether OCR read it from the picture.
    """

    def __init__(self, text: str, read: bool) -> None:
        self.text, self.read = text, read
        self.words = _PUNCTUATION.sub("", text.casefold()).split()
        self.letters = "".join(self.words)
        self.trigrams = trigrams(self.letters)


@dataclass(frozen=True)
class Signature:
    """One meme, as it is matched."""

    features: Floats
    """The image tower's features [views, width], each row scaled to length 1."""
    caption: Caption

    def projections(self, common: Floats) -> Floats:
        """Project picture and words with equal weight, or else the memes on one template would hide each other."""
        picture = directions(self.features, common).mean(axis=0) @ random_signs(len(common), CODE_BITS)
        hashes = (hashlib.blake2b(part.encode(), digest_size=CODE_BITS // 8).digest() for part in self.caption.trigrams)
        return unit_length(picture) + unit_length(signs(b"".join(hashes), CODE_BITS).sum(axis=0))


def directions(features: Floats, common: Floats) -> Floats:
    """Remove the unit vector `common`, which all memes share and which tells none apart, and scale to length 1."""
    return unit_length(features - np.outer(features @ common, common))


def trigrams(letters: str) -> set[str]:
    """Every run of three letters. A shorter text is its own only trigram."""
    return {letters[start : start + 3] for start in range(max(len(letters) - 2, 1))} - {""}


def sketch(pixels: Pixels) -> Floats:
    """A few random projections of each region of each view, as [views, regions, projections].

    The features cannot prove that two pictures are the same, because a small added word moves them less than INT8
    does. Random projections keep distances (Johnson and Lindenstrauss), so a sketch shows whether any one region has
    changed. It keeps 16 numbers for a region of about 3,000, which is too few to give back more than a blur.
    """
    regions, cells = _REGIONS_PER_SIDE, _CELLS_PER_REGION_SIDE
    small = [Image.fromarray(view).resize((regions * cells,) * 2, Image.Resampling.BOX) for view in pixels]
    grid = np.array(small, np.float32).reshape(len(pixels), regions, cells, regions, cells, 3)
    values = grid.swapaxes(2, 3).reshape(len(pixels), regions**2, -1)
    projected: Floats = values @ random_signs(values.shape[2], _PROJECTIONS_PER_REGION) / values.shape[2] ** 0.5
    return projected


@cache
def random_signs(rows: int, columns: int) -> Floats:
    """A fixed matrix of -1 and 1. It comes from a hash function, because NumPy's random streams may change."""
    return signs(hashlib.shake_128(b"hcedge known memes").digest(rows * columns // 8), columns)


def signs(bits: bytes, columns: int) -> Floats:
    """Read bits as rows of -1 and 1."""
    return np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(-1, columns).astype(np.float32) * 2 - 1
