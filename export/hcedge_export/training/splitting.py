"""Holding out validation memes by their content, and finding what leaks across a split."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hcedge.arrays import Flags
from hcedge.host.progress import log
from hcedge_export.features.extraction import Content

_VALIDATION_SHARE = 0.2
_OVERSIZED_SHARE, _OVERSIZED_ROWS = 0.05, 20
_INSEPARABLE_SHARE = 0.75


def hold_out(memes: Sequence[Content], earlier: Mapping[str, bool]) -> Flags:
    """Return whether each meme is held out for validation.

    Memes that share an image or a caption, directly or through other memes, form a group and stay on one side. A meme
    in `earlier` keeps its side, and a new meme joins its group. A wholly new group is placed by its lowest hash.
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
    """Count the validation memes whose image, caption, or both also occur in training."""
    training = [meme for meme, held in zip(memes, held_out, strict=True) if not held]
    validation = [meme for meme, held in zip(memes, held_out, strict=True) if held]
    seen = {part: {getattr(meme, part) for meme in training} - {""} for part in ("image", "caption", "key")}
    counts = (sum(getattr(meme, part) in values for meme in validation) for part, values in seen.items())
    return dict(zip(("image", "caption", "both"), counts, strict=True))


def _groups(memes: Sequence[Content]) -> list[list[int]]:
    """Find the connected components of the graph in which each meme links its image to its caption."""
    if not memes:
        return []
    hashes = [(meme.image, meme.caption or meme.image) for meme in memes]
    ends = np.unique(hashes, return_inverse=True)[1].reshape(-1, 2)
    links = coo_array((np.ones(len(memes)), ends.T), shape=(2 * len(memes),) * 2)
    components = connected_components(links, directed=False)[1][ends[:, 0]]
    rows = defaultdict(list)
    for row, component in enumerate(components):
        rows[component].append(row)
    return list(rows.values())
