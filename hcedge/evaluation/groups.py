"""Grouping memes into slices, duplicates and confounders."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import msgspec
import numpy as np

from hcedge.errors import ManifestError
from hcedge.evaluation.figures import LabelledScores
from hcedge.manifests import Meme
from hcedge.manifests.records import column_key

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
        value = next((value for name, value in meme.fields.items() if column_key(name) == column_key(column)), None)
        for item in dict.fromkeys(map(str, value)) if isinstance(value, list) and value else [value]:
            rows[_BLANK if item in (None, []) else str(item).strip()].append(row)
    if set(rows) == {_BLANK}:
        raise ManifestError(f"no meme has a column {column!r} to slice by. The first has {list(memes[0].fields)}")
    if len(rows) > _MOST_SLICES:
        raise ManifestError(f"the column {column!r} has {len(rows)} values, and slices are limited to {_MOST_SLICES}")
    return dict(sorted(rows.items()))


def duplicates(memes: Sequence[Meme], keys: Sequence[Hashable]) -> list[list[str | int]]:
    """Return the ids of each set of memes with the same key."""
    return [[memes[row].id for row in rows] for rows in _sharing(keys)]


def confounders(scored: LabelledScores, keys: Sequence[Hashable]) -> Confounders | None:
    """Measure the pairs of memes that have the same key and different labels. An empty key pairs with nothing."""
    right = scored.right
    pairs = right_pairs = 0
    involved: list[int] = []
    for rows in _sharing(keys):
        if unlike := _unlike_pairs([scored.truth[row].tobytes() for row in rows]):
            pairs += unlike
            right_pairs += _unlike_pairs([scored.truth[row].tobytes() for row in rows if right[row]])
            involved += rows
    return Confounders(pairs, right_pairs / pairs, float(np.mean(right[involved]))) if pairs else None


def _sharing(keys: Sequence[Hashable]) -> list[list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return [group for key, group in rows.items() if key and len(group) > 1]


def _unlike_pairs(labels: Sequence[bytes]) -> int:
    return (len(labels) ** 2 - sum(count**2 for count in Counter(labels).values())) // 2
