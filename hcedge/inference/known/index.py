"""Finding the few entries that are worth comparing with a meme, among millions.

A meme's code is a SimHash of its picture and its words together: the signs of 256 random projections. The Hamming
distance between two codes estimates the angle between the memes. Faiss scans a million such codes in about a
millisecond, so the index needs no graph and no file of its own, and it cannot disagree with the record after a crash.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import faiss
import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Floats
from hcedge.bundle.baseline import unit_length
from hcedge.inference.known.signature import Caption, Signature, directions, random_signs, signs

CODE_BYTES = 32
_CODE_BITS = 8 * CODE_BYTES
_NEAREST = 32
_DUPLICATE_BITS = 48  # This distance is a cosine of about 0.83.
_LATEST_DUPLICATES = 128
_NO_ENTRY = -1


def project_picture(features: Floats, common: Floats) -> Floats:
    return unit_length(directions(features, common).mean(axis=0) @ random_signs(len(common), _CODE_BITS))


def project_words(caption: Caption) -> Floats:
    return unit_length(signs(b"".join(map(_hash, caption.trigrams)), _CODE_BITS).sum(axis=0))


def join_code(picture: Floats, words: Floats) -> bytes:
    """The words count as much as the picture. Otherwise thousands of memes on one template would hide each other."""
    return np.packbits(picture + words > 0).tobytes()


class Index:
    """Codes by the number of their decision. The caller keeps threads apart."""

    def __init__(self, common: Floats) -> None:
        self._common = common
        self._codes = faiss.IndexBinaryIDMap(faiss.IndexBinaryFlat(_CODE_BITS))

    def code(self, signature: Signature) -> bytes:
        """Return a meme's code. Codes are stored, so any change to them needs a new format version."""
        return join_code(project_picture(signature.features, self._common), project_words(signature.caption))

    def add(self, rows: Sequence[tuple[int, bytes]]) -> None:
        numbers = np.array([number for number, _ in rows], np.int64)
        self._codes.add_with_ids(_matrix(b"".join(code for _, code in rows)), numbers)

    def remove(self, numbers: Sequence[int]) -> None:
        with _one_thread():
            self._codes.remove_ids(faiss.IDSelectorBatch(np.array(numbers, np.int64)))

    def shortlist(self, code: bytes) -> set[int]:
        """The nearest entries. If near-duplicates fill the list, the latest of those are added, since they decide."""
        with _one_thread():
            (distances,), (numbers,) = self._codes.search(_matrix(code), _NEAREST)
            found = set(numbers.tolist()) - {_NO_ENTRY}
            if distances[-1] < _DUPLICATE_BITS:
                duplicates = self._codes.range_search(_matrix(code), _DUPLICATE_BITS)[2]
                found.update(np.sort(duplicates)[-_LATEST_DUPLICATES:].tolist())
        return found


@contextmanager
def _one_thread() -> Iterator[None]:
    """One query gains nothing from OpenMP, whose threads would spin on the towers' cores and hang after a fork."""
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(threads)


def _matrix(codes: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(codes, np.uint8).reshape(-1, CODE_BYTES)


def _hash(trigram: str) -> bytes:
    return hashlib.blake2b(trigram.encode(), digest_size=CODE_BYTES).digest()
