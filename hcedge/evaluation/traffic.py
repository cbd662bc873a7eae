"""What a threshold does in traffic with another share of hateful uploads than the labelled memes have.

Recall and the false-positive rate are each measured within one class, so they carry over from labelled memes to traffic
of the same kind. Precision and the flag rate do not, and follow from those two and the prevalence by Bayes' rule.
"""

from typing import Any

import msgspec
import numpy as np

from hcedge.arrays import Flags, Interval
from hcedge.errors import HcedgeError
from hcedge.evaluation.intervals import wilson

ASSUMED_PREVALENCE = 0.01
"""The share of hateful uploads that reports show when nobody has stated one."""

_DRAWS = 4000


class Traffic(msgspec.Struct):
    """The figures count whole uploads, so for a multi-label model any label makes one hateful or flagged."""

    prevalence: float
    precision: float | None
    """This is None if nothing is flagged."""
    recall: float
    flag_rate: float
    false_flags_per_1000: float
    reviews_per_1000: float
    """The uploads that a person must look at: those that are flagged, and those with no score."""
    intervals: dict[str, Interval]


def check_prevalence(prevalence: float | None) -> None:
    if prevalence is not None and not 0 < prevalence < 1:
        raise HcedgeError(f"the prevalence is a fraction between 0 and 1, such as 0.01 for 1%, not {prevalence:g}")


def mixed(prevalence: float, among_hateful: Any, among_others: Any) -> Any:
    """Return the rate over all traffic of something that has these rates in the two classes."""
    return prevalence * among_hateful + (1 - prevalence) * among_others


def measure_traffic(hateful: Flags, flagged: Flags, unscored: Flags, prevalence: float) -> Traffic | None:
    """Reweight the two classes of some uploads to the prevalence. The result is None if a class is absent."""
    if hateful.all() or not hateful.any():
        return None
    classes = hateful, ~hateful
    recall, false_rate = (float(flagged[rows].mean()) for rows in classes)
    flag_rate, per_1000 = mixed(prevalence, recall, false_rate), 1000 * (1 - prevalence)
    precision = prevalence * recall / flag_rate if flag_rate else None
    counts = [(int(flagged[rows].sum()), int(rows.sum())) for rows in classes]
    low, high = wilson(*counts[1])
    intervals = {"recall": wilson(*counts[0]), "false_flags_per_1000": (per_1000 * low, per_1000 * high)}
    if precision is not None:
        intervals["precision"] = _precision_interval(counts, prevalence, precision)
    reviews = 1000 * mixed(prevalence, *(float((flagged | unscored)[rows].mean()) for rows in classes))
    return Traffic(prevalence, precision, recall, flag_rate, per_1000 * false_rate, reviews, intervals)


def _precision_interval(counts: list[tuple[int, int]], prevalence: float, precision: float) -> Interval:
    """Draw each class's rate from its Jeffreys posterior, which allows for false flags even if none was seen."""
    random = np.random.default_rng(0)
    recall, false_rate = (random.beta(flags + 0.5, memes - flags + 0.5, _DRAWS) for flags, memes in counts)
    low, high = np.quantile(prevalence * recall / mixed(prevalence, recall, false_rate), [0.025, 0.975])
    return min(float(low), precision), max(float(high), precision)
