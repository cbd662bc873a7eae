"""What a bundle keeps of its export memes: aggregates only, from which no single meme can be recovered."""

from typing import Annotated

import msgspec
import numpy as np

from hcedge.arrays import Flags, Floats

MIN_MEMES = 20
"""With fewer memes than this, a mean is too noisy to compare with, and says too much about each meme."""

_DECIMALS = 5


class Spread(msgspec.Struct, frozen=True):
    """Where one tower's features lie, after each has been scaled to length 1."""

    mean: tuple[float, ...]
    variance: Annotated[float, msgspec.Meta(ge=0)]
    """The mean squared distance of a meme's features from `mean`."""


class Baseline(msgspec.Struct, frozen=True):
    """Drift is measured from here, and known memes are compared around the image mean."""

    memes: Annotated[int, msgspec.Meta(ge=1)]
    image: Spread
    text: Spread
    flag_rate: float
    """The share of the memes that were flagged, at the thresholds of the export."""


def measure_baseline(image: Floats, text: Floats, flagged: Flags) -> Baseline | None:
    """Aggregate the features [memes, width] of each meme's first view. The result is None if the memes are too few."""
    if len(flagged) < MIN_MEMES:
        return None
    return Baseline(len(flagged), _spread(image), _spread(text), float(np.mean(flagged)))


def unit_length(rows: Floats) -> Floats:
    """Scale each row to length 1. A row of zeros stays as it is."""
    scaled: Floats = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), np.finfo(np.float32).tiny)
    return scaled


def _spread(features: Floats) -> Spread:
    rows = unit_length(features.astype(np.float64))
    return Spread(tuple(rows.mean(axis=0).round(_DECIMALS).tolist()), float(rows.var(axis=0, ddof=1).sum()))
