"""What a bundle records of the parity gate."""

from typing import Literal

import msgspec

from hcedge.arrays import Interval


class Tolerances(msgspec.Struct, frozen=True, omit_defaults=True):
    """The gate's limits, as fractions. None means that there is no limit.

    The largest difference, the mean difference and the shared words are hard limits. A few hundred rows cannot settle
    the others, so each of those fails a variant only when its whole 95% interval is past the limit.
    """

    max_difference: float | None = None
    mean_difference: float | None = None
    p99_difference: float | None = None
    same_decision: float | None = None
    same_when_flagged: float | None = None
    auroc_drop: float | None = None
    same_words: float | None = None
    """For OCR only: the share of words that the variant's reading and the full-precision one have in common."""


class Measure(msgspec.Struct, frozen=True, omit_defaults=True):
    value: float
    interval: Interval | None = None


class Side(msgspec.Struct, frozen=True):
    """How the reference or the variant did on its own. All but the flag rate need labels."""

    flag_rate: float
    accuracy: float | None = None
    weighted_f1: float | None = None
    auroc: float | None = None


class Parity(msgspec.Struct, frozen=True):
    """The gate's findings. They are aggregates only, so a bundle can carry them."""

    status: Literal["passed", "failed", "inconclusive"]
    rows: int
    hardware: str
    tolerances: Tolerances
    measures: dict[str, Measure]
    """Keyed by the fields of `Tolerances`."""
    misses: tuple[str, ...]
    reference: Side
    variant: Side
    feature_cosines: dict[str, float] = {}
    threshold: float | None = None
    """The threshold that these figures were taken at."""
