"""Holding out validation memes by their content, and finding what leaks across a split."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Flags
from hcedge.host.progress import log

_VALIDATION_SHARE = 0.2
_OVERSIZED_SHARE, _OVERSIZED_ROWS = 0.05, 20
_INSEPARABLE_SHARE = 0.75


@dataclass(frozen=True)
class Content:
    """Hashes of a meme's image file and of its caption's tokens. An empty caption has none, and ties no memes."""

    image: str
    caption: str

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.image} {self.caption}".encode()).hexdigest()[:24]


def hold_out(memes: Sequence[Content], earlier: Mapping[str, bool]) -> Flags:
    """Whether each meme is for validation. Memes that share an image or a caption, even by way of others, go together.

    A meme in `earlier` keeps its side, and new memes join their group's. A group that is new goes by its lowest hash.
    """
    held_out, groups = np.zeros(len(memes), bool), _groups(memes)
    if (largest := max(map(len, groups), default=0)) > max(_INSEPARABLE_SHARE * len(memes), _OVERSIZED_ROWS):
        log.warning(
            "%d of %d memes are tied by shared images or captions, which leaves too few for validation. "
            "Only shared images keep memes together in this split. For a clean one, give --val",
            *(largest, len(memes)),
        )
        groups = _groups([Content(meme.image, "") for meme in memes])
    for rows in groups:
        keys = [memes[row].key for row in rows]
        sides = {earlier[key] for key in keys if key in earlier}
        if oversized := len(rows) > max(_OVERSIZED_SHARE * len(memes), _OVERSIZED_ROWS):
            log.warning(
                "%d of %d memes are tied by shared images or captions. New ones among them all go to training",
                *(len(rows), len(memes)),
            )
        # The lowest of many hashes is small, so it is hashed again.
        draw = int.from_bytes(hashlib.sha256(min(keys).encode()).digest()[:4], "big") / 2**32
        side = not oversized and (sides == {True} if sides else draw < _VALIDATION_SHARE)
        held_out[rows] = [earlier.get(key, side) for key in keys]
    return held_out


def count_leaks(memes: Sequence[Content], held_out: Flags) -> dict[str, int]:
    """How many validation memes have an image, a caption, or both, that training also has."""
    training = [meme for meme, held in zip(memes, held_out, strict=True) if not held]
    validation = [meme for meme, held in zip(memes, held_out, strict=True) if held]
    seen = {part: {getattr(meme, part) for meme in training} - {""} for part in ("image", "caption", "key")}
    counts = (sum(getattr(meme, part) in values for meme in validation) for part, values in seen.items())
    return dict(zip(("image", "caption", "both"), counts, strict=True))


def _groups(memes: Sequence[Content]) -> list[list[int]]:
    """Connected components, by union-find."""
    parents: dict[str, str] = {}

    def root(node: str) -> str:
        while parents.setdefault(node, node) != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for meme in memes:
        if meme.caption:
            parents[root(meme.caption)] = root(meme.image)
    rows = defaultdict(list)
    for row, meme in enumerate(memes):
        rows[root(meme.image)].append(row)
    return list(rows.values())
