"""Finding the few entries that are worth comparing with a meme, among millions.

An entry's code holds the signs of 256 projections. A copy seldom changes the sign of a large projection, so a search
reads only the bits of the query's largest ones. The codes are also kept bit-sliced, with one row of packed bits for
each projection, which lets NumPy count the agreeing bits of a million entries in about a millisecond.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Floats
from hcedge.inference.known.codes import CODE_BITS

_Bits = NDArray[np.uint8]
_Numbers = NDArray[np.int64]

_RANKED = 256  # At least this many entries pass the scan, and are ranked by all of their bits.
_OPEN_BLOCK = 16_384  # A block takes further entries until it has this many, so that adding one copies little.
_SLICED_AT_ONCE = 4096
_BIT_MASKS = (128 >> np.arange(8)).astype(np.uint8)[:, None]


@dataclass(frozen=True)
class _Block:
    numbers: _Numbers
    codes: _Bits  # [entries, bytes]
    slices: _Bits  # [bits, entries / 8]
    present: _Bits  # [entries / 8]

    @classmethod
    def of(cls, numbers: _Numbers, codes: _Bits) -> "_Block":
        parts = (codes[start : start + _SLICED_AT_ONCE] for start in range(0, len(codes), _SLICED_AT_ONCE))
        slices = [np.packbits(part.T.copy()[:, None] & _BIT_MASKS, axis=2).reshape(CODE_BITS, -1) for part in parts]
        return cls(numbers, codes, np.hstack(slices), np.packbits(np.ones(len(numbers), bool)))

    def without(self, numbers: Sequence[int]) -> "_Block":
        return replace(self, present=self.present & np.packbits(np.isin(self.numbers, numbers, invert=True)))

    def scan(self, projections: Floats, bits: int) -> _Numbers:
        """Return the rows that agree best with the signs of the largest projections."""
        if len(self.present) <= _RANKED:
            return _rows(self.present)
        largest = np.argsort(-np.abs(projections))[:bits]
        digits = _count([self.slices[bit] if projections[bit] > 0 else ~self.slices[bit] for bit in largest])
        above, tied = np.zeros_like(self.present), self.present
        for digit in digits:  # This finds the lowest count to accept, one binary digit at a time.
            if np.count_nonzero(wider := above | tied & digit) >= _RANKED:
                tied = tied & digit
            else:
                above, tied = wider, tied & ~digit
        return _rows(above | tied)


@dataclass(frozen=True)
class Index:
    """Codes by the number of their decision. An index never changes, so threads share it without a lock."""

    blocks: tuple[_Block, ...] = ()

    def updated(self, added: Iterable[tuple[int, bytes]], removed: Sequence[int]) -> "Index":
        blocks = [block.without(removed) for block in self.blocks] if removed else list(self.blocks)
        listed, joined = [], bytearray()
        for number, code in added:
            listed.append(number)
            joined += code
        if not listed:
            return Index(tuple(blocks))
        numbers, codes = np.array(listed, np.int64), np.frombuffer(joined, np.uint8).reshape(-1, CODE_BITS // 8)
        while blocks and len(blocks[-1].numbers) < max(_OPEN_BLOCK, len(numbers)):
            last = blocks.pop()
            rows = _rows(last.present)
            numbers, codes = np.append(last.numbers[rows], numbers), np.vstack([last.codes[rows], codes])
        return Index((*blocks, _Block.of(numbers, codes)))

    def search(self, projections: Floats, bits: int) -> tuple[_Numbers, Floats]:
        """Return the numbers of some hundreds of the nearest entries in rising order, and an estimate of each cosine.

        `bits` is how many bits the scan reads. It is one less than a power of two, and loose copies need more.
        """
        weights = (projections / max(np.abs(projections).sum(), 1e-9)).astype(np.float32)
        numbers, sums = [np.zeros(0, np.int64)], [np.zeros(0, np.float32)]
        for block in self.blocks:
            rows = block.scan(projections, bits)
            numbers.append(block.numbers[rows])
            sums.append(np.einsum("rb,b->r", np.unpackbits(block.codes[rows], axis=1).astype(np.float32), weights))
        return np.concatenate(numbers), 2 * np.concatenate(sums) - weights.sum()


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


def _rows(marks: _Bits) -> _Numbers:
    marked = np.flatnonzero(marks != 0)
    places = np.flatnonzero(np.unpackbits(marks[marked]))
    return np.asarray(8 * marked[places // 8] + places % 8, np.int64)
