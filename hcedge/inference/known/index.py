"""Finding the few entries that are worth comparing with a meme, among millions.

An entry's code is a SimHash: the signs of 256 random projections. A copy seldom changes the sign of a large projection,
so a search reads only the bits of the query's largest ones. The codes are also kept bit-sliced, with one row of packed
bits for each projection, which lets NumPy count the agreeing bits of a million entries in about a millisecond.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Floats
from hcedge.inference.known.signature import CODE_BITS

_Bits = NDArray[np.uint8]

_SCANNED_BITS = 31  # One less than a power of two leaves no bit over when they are added in threes.
_RANKED = 256  # About this many entries pass the scan, and are ranked by all of their bits.
_NEAREST = 32
_DUPLICATE = 0.83  # Nearness estimates the cosine between two memes.
_BIT_MASKS = (128 >> np.arange(8)).astype(np.uint8)[:, None]


class Index:
    """Codes by the number of their decision. The caller keeps threads apart."""

    def __init__(self) -> None:
        self._numbers = np.zeros(0, np.int64)
        self._codes = np.zeros((0, CODE_BITS // 8), np.uint8)
        self._slices = np.zeros((CODE_BITS, 0), np.uint8)

    def add(self, rows: Sequence[tuple[int, bytes]]) -> None:
        whole_bytes = len(self._numbers) // 8
        codes = np.frombuffer(b"".join(code for _, code in rows), np.uint8).reshape(len(rows), -1)
        self._numbers = np.append(self._numbers, [number for number, _ in rows])
        self._codes = np.concatenate([self._codes, codes])
        slices = np.packbits(self._codes[8 * whole_bytes :].T.copy()[:, None] & _BIT_MASKS, axis=2)
        self._slices = np.hstack([self._slices[:, :whole_bytes], slices.reshape(CODE_BITS, -1)])

    def shortlist(self, projections: Floats) -> list[int]:
        """Return the numbers of the nearest entries, and of the latest near-duplicates, since the latest decides."""
        largest = np.argsort(-np.abs(projections))[:_SCANNED_BITS]
        agreeing = [self._slices[bit] if projections[bit] > 0 else ~self._slices[bit] for bit in largest]
        rows = np.flatnonzero(np.unpackbits(_highest(_count(agreeing)), count=len(self._numbers)).view(bool))
        weights = projections / np.abs(projections).sum()
        nearness = 2 * np.einsum("rb,b->r", np.unpackbits(self._codes[rows], axis=1), weights) - weights.sum()
        nearest, duplicates = rows[np.argsort(nearness)[-_NEAREST:]], rows[nearness > _DUPLICATE][-_NEAREST:]
        return list(self._numbers[np.union1d(nearest, duplicates)].tolist())


def _count(slices: list[_Bits]) -> list[_Bits]:
    """Add up the slices with full adders, and return the binary digits of each entry's sum, the highest first."""
    if not slices:
        return []
    total, carries = slices[0], []
    for first, second in zip(slices[1::2], slices[2::2], strict=True):
        either = first ^ second
        carries.append(first & second | either & total)
        total = total ^ either
    return [*_count(carries), total]


def _highest(digits: list[_Bits]) -> _Bits:
    """Mark the entries with the highest sums, by finding the lowest sum to accept one digit at a time."""
    above, tied = np.zeros_like(digits[0]), np.full_like(digits[0], 255)
    for digit in digits:
        if np.count_nonzero(wider := above | tied & digit) >= _RANKED:
            tied = tied & digit
        else:
            above, tied = wider, tied & ~digit
    return above | tied
