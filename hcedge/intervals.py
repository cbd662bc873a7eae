"""95% intervals."""

import math
from collections.abc import Callable

import numpy as np

from hcedge.arrays import Floats, Integers

Interval = tuple[float, float]

_Z = 1.959964
_RESAMPLES = 1000


def wilson(successes: float, trials: int) -> Interval:
    """Wilson's score interval for a proportion. Unlike the normal interval, it holds near 0 and 1."""
    if not trials:
        return 0.0, 1.0
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    reach = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


def quantile_interval(fractions: Floats, quantile: float) -> Interval:
    """Order statistics around a quantile: the count of values below it is binomial, whatever their distribution.

    With too few values no order statistic bounds it, and the interval reaches to 0 or 1.
    """
    count = len(fractions)
    below = np.arange(count)
    ratios = np.log((count - below) / (below + 1) * quantile / (1 - quantile))  # of each probability to the one before
    cumulative = np.exp(count * math.log(1 - quantile) + np.cumsum([0, *ratios])).cumsum()
    low, high = np.searchsorted(cumulative, [0.025, 0.975])
    ranked = np.concatenate([[0], np.sort(fractions), [1]])
    return float(ranked[low]), float(ranked[high + 1])


def bootstrap(statistic: Callable[[Integers], float | None], rows: int) -> Interval:
    """A seeded percentile interval. `statistic` takes row indices, and gives None where it is undefined."""
    random = np.random.default_rng(0)
    values = (statistic(random.integers(rows, size=rows)) for _ in range(_RESAMPLES))
    low, high = np.quantile([value for value in values if value is not None], [0.025, 0.975])
    return float(low), float(high)
