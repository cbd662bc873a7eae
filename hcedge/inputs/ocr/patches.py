"""Splitting a mask into its connected patches."""

import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Flags


def patches(mask: Flags, least: int = 1) -> list[NDArray[np.intp]]:
    """Return the pixels [count, (x, y)] of each patch that has at least so many. A patch is joined by sides.

    The work is done on runs of pixels along the rows, which are far fewer than the pixels.
    """
    stride = mask.shape[1] + 1
    starts, ends = np.flatnonzero(np.diff(mask, axis=1, prepend=False, append=False)).reshape(-1, 2).T
    # Each run touches a range of the runs in the row above.
    first, last = ends.searchsorted(starts - stride, "right"), starts.searchsorted(ends - stride)
    labels = np.arange(len(starts))
    lower = np.repeat(labels, last - first)
    upper = first[lower] + np.arange(len(lower)) - lower.searchsorted(lower)
    while ((pairs := labels[np.stack([lower, upper])])[0] != pairs[1]).any():
        np.minimum.at(labels, pairs.max(axis=0), pairs.min(axis=0))
        while (labels != labels[labels]).any():
            labels = labels[labels]
    labels = np.repeat(labels, ends - starts)
    kept = np.flatnonzero(np.bincount(labels)[labels] >= least)
    order = kept[labels[kept].argsort(kind="stable")]
    rows, columns = np.divmod(np.flatnonzero(mask)[order], mask.shape[1])
    return np.split(np.stack([columns, rows], axis=1), np.flatnonzero(np.diff(labels[order], prepend=-1)))[1:]
