"""Grouping memes into slices, duplicates and confounders."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import msgspec
import numpy as np

from hcedge.errors import ManifestError
from hcedge.evaluation.figures import LabelledScores
from hcedge.manifests import Meme

_Key = TypeVar("_Key")
_MOST_SLICES = 100
_BLANK = "(none)"


class Confounders(msgspec.Struct):
    """Pairs that share a caption or an image and have different labels.

    A model that leans on the shared half gives both the same answer, and so gets one of each pair wrong.
    """

    pairs: int
    both_right: float
    accuracy: float
    """The accuracy on the memes that are in any such pair."""


def slice_rows(memes: Sequence[Meme], column: str) -> dict[str, list[int]]:
    """Return the rows of each value of a column. A meme whose value is a list is in the slice of each item."""
    rows = defaultdict(list)
    for row, meme in enumerate(memes):
        value = meme.value(column)
        for item in dict.fromkeys(map(str, value)) if isinstance(value, list) and value else [value]:
            rows[_BLANK if item in (None, []) else str(item).strip()].append(row)
    if set(rows) == {_BLANK}:
        raise ManifestError(f"no meme has a column {column!r} to slice by. The first has {list(memes[0].fields)}")
    if len(rows) > _MOST_SLICES:
        raise ManifestError(f"the column {column!r} has {len(rows)} values, and slices are limited to {_MOST_SLICES}")
    return dict(sorted(rows.items()))


def confounders(scored: LabelledScores, keys: Sequence[Hashable]) -> Confounders | None:
    """Measure the pairs of memes that have the same key and different labels. An empty key pairs with nothing."""
    right = np.all(scored.flagged == scored.truth, axis=1)
    pairs = right_pairs = 0
    involved: list[int] = []
    for rows in sharing(keys):
        if unlike := _unlike_pairs([scored.truth[row].tobytes() for row in rows]):
            pairs += unlike
            right_pairs += _unlike_pairs([scored.truth[row].tobytes() for row in rows if right[row]])
            involved += rows
    return Confounders(pairs, right_pairs / pairs, float(np.mean(right[involved]))) if pairs else None


def rows_by_key(keys: Iterable[_Key]) -> dict[_Key, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def sharing(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return each set of rows with the same key, unless that key is empty."""
    return [rows for key, rows in rows_by_key(keys).items() if key and len(rows) > 1]


def _unlike_pairs(labels: Sequence[bytes]) -> int:
    return (len(labels) ** 2 - sum(count**2 for count in Counter(labels).values())) // 2
