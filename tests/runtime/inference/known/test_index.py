"""The bit-sliced search, against a plain count of differing bits."""

import numpy as np
import pytest

from hcedge.inference.known.index import Index


@pytest.mark.parametrize("parts", [[1], [9, 1, 30], [20_001, 3, 20_000, 17_000, 5]])
def test_a_search_finds_what_a_full_comparison_does_and_nothing_that_was_removed(parts):
    rng, index = np.random.default_rng(0), Index()
    vectors = rng.normal(size=(sum(parts), 256)).astype(np.float32)
    codes = np.packbits(vectors > 0, axis=1)
    for rows in np.split(np.arange(len(codes)), np.cumsum(parts)[:-1]):
        index = index.updated(((row, codes[row].tobytes()) for row in rows), [])
    for row in (0, len(codes) // 2, len(codes) - 1):
        copy = vectors[row] + rng.normal(size=256).astype(np.float32)
        numbers, cosines = index.search(copy, 31)
        assert numbers[cosines.argmax()] == row
        assert cosines == pytest.approx(np.sign(vectors[numbers]) @ copy / np.abs(copy).sum(), abs=1e-5)
        assert len(numbers) < 5000
        assert row not in index.updated([], [row]).updated([(10**6, bytes(32))], []).search(copy, 31)[0]
