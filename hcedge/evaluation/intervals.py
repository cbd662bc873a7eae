"""95% confidence intervals for proportions, quantiles and arbitrary statistics."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from hcedge.arrays import Floats, Integers, Interval

_Z = 1.959964
_RESAMPLES = 1000


def wilson(successes: float, trials: int) -> Interval:
    """Return Wilson's score interval for a proportion. Unlike the normal interval, it holds near 0 and 1."""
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


def bootstrap(statistics: Callable[[Integers], Mapping[str, float | None]], rows: int) -> dict[str, Interval]:
    """Return seeded percentile intervals. `statistics` takes row indices, and gives None for an undefined value."""
    random = np.random.default_rng(0)
    samples = defaultdict(list)
    for _ in range(_RESAMPLES):
        for name, value in statistics(random.integers(rows, size=rows)).items():
            if value is not None:
                samples[name].append(value)
    return {name: (float(np.quantile(v, 0.025)), float(np.quantile(v, 0.975))) for name, v in samples.items()}
