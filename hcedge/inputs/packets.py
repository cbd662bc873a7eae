"""Choosing which packets of a video to decode, when all of them would cost too much.

A key frame can be decoded alone. Any other frame needs those before it, back to a key frame. So the choice is how far
to go in each group of frames. The sizes of the packets tell where that is worth it, without any decoding: a cut or a
new word takes far more bytes than the frames around it.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hcedge.arrays import Flags, Floats

_NEIGHBOURS = 8  # Among so many packets is a full-sized one, whatever the pattern of B-frames.
_CHANGE_RATIO = 2.5
_EMPTY_BYTES = 100  # A packet of this size changes nothing, so differences below it mean nothing.
_KEY_SHARE = 0.6  # of the allowance, so that some is left for what happens between key frames


class Plan(NamedTuple):
    decoded: Flags  # [packets]
    missed_changes: int
    """In how many groups the packets show a change that will not be decoded."""


def plan(sizes: Floats, keys: Flags, disposable: Flags, costs: Floats, allowance: float) -> Plan:
    """Take the key frames, then the way to each change from the largest down, and then whatever else fits.

    The arrays are in the order of decoding. A disposable packet is a brief frame that no other depends on.
    """
    if costs.sum() <= allowance:
        return Plan(np.ones(len(sizes), bool), 0)
    keys = np.r_[True, keys[1:]]
    starts, group = np.flatnonzero(keys), keys.cumsum() - 1
    change = _change(np.where(keys, 0, sizes))
    needed = ~disposable | keys | ((change > _CHANGE_RATIO) & (sizes > _EMPTY_BYTES))
    totals = np.r_[0, (costs * needed).cumsum()]
    ends = starts.copy()  # Each group is decoded up to here.
    count = max(min(len(starts), int(len(starts) * _KEY_SHARE * allowance / costs[keys].sum())), 1)
    change[-1] = max(change[-1], _CHANGE_RATIO)  # The clip rests on its last frame.
    for packet in (*starts[np.linspace(0, len(starts) - 1, count).astype(int)], *np.argsort(-change, kind="stable")):
        cost = totals[packet + 1] - totals[ends[group[packet]]]
        if 0 < cost <= allowance or packet == ends[0] == 0:
            allowance, ends[group[packet]] = allowance - cost, packet + 1
    reached = np.arange(len(sizes)) < ends[group]
    return Plan(reached & needed, len(set(group[~reached & needed & (keys | (change > _CHANGE_RATIO))])))


def _change(sizes: Floats) -> Floats:
    """The ratio between the largest of the latest packets and the largest of those before, whichever is larger.

    So a change counts until a few frames after it, by which time the encoder has sharpened the new picture.
    """
    largest = sliding_window_view(np.pad(sizes, (2 * _NEIGHBOURS - 1, 0), "reflect"), _NEIGHBOURS).max(axis=1)
    before, latest = largest[:-_NEIGHBOURS] + _EMPTY_BYTES, largest[_NEIGHBOURS:] + _EMPTY_BYTES
    return np.asarray(np.maximum(latest / before, before / latest))
