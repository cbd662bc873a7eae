"""The figures of one set of scored memes."""

from dataclasses import dataclass

import msgspec
import numpy as np

from hcedge.arrays import Flags, Floats, Integers, Interval
from hcedge.bundle.settings import Output
from hcedge.evaluation import metrics
from hcedge.evaluation.intervals import bootstrap, wilson
from hcedge.evaluation.metrics import Confusion


@dataclass(frozen=True)
class LabelledScores:
    """Labels and scores [memes, main outputs]."""

    outputs: tuple[Output, ...]
    truth: Flags
    scores: Floats
    flagged: Flags
    """The decisions as they were made, in which known memes can override the thresholds."""

    @classmethod
    def of(cls, outputs: tuple[Output, ...], truth: Flags, scores: Floats) -> "LabelledScores":
        """Let the outputs' thresholds decide."""
        return cls(outputs, truth, scores, scores >= [output.threshold for output in outputs])

    @property
    def thresholds(self) -> Floats:
        return np.array([output.threshold for output in self.outputs])

    def where(self, rows: Flags | Integers) -> "LabelledScores":
        return LabelledScores(self.outputs, self.truth[rows], self.scores[rows], self.flagged[rows])

    def summary(self) -> dict[str, float | None]:
        return metrics.summary(self.truth, self.scores, self.flagged)


class ClassFigures(msgspec.Struct):
    name: str
    support: int
    precision: float
    recall: float
    f1: float


class Figures(msgspec.Struct, kw_only=True):
    rows: int
    """The memes that were scored. The metrics cover only these."""
    accuracy: float
    weighted_f1: float
    macro_f1: float
    micro_f1: float | None = None
    """Only a multi-label model has this."""
    auroc: float | None
    average_precision: float | None
    intervals: dict[str, Interval]
    """The 95% intervals of the metrics above."""
    classes: list[ClassFigures]
    confusion: Confusion
    """For a multi-label model, these counts are summed over the labels."""


class Difference(msgspec.Struct):
    new: float
    old: float
    difference: float
    interval: Interval


def figures(scored: LabelledScores) -> Figures:
    names = [output.name for output in scored.outputs]
    names = names if len(names) > 1 else [f"not {names[0]}", names[0]]
    counts = metrics.classes(scored.truth, scored.flagged)
    return Figures(
        rows=len(scored.truth),
        **scored.summary(),  # type: ignore[arg-type]
        intervals=_intervals(scored),
        classes=[ClassFigures(n, c.support, c.precision, c.recall, c.f1) for n, c in zip(names, counts, strict=True)],
        confusion=Confusion.count(scored.truth, scored.flagged),
    )


def differences(new: LabelledScores, old: LabelledScores) -> dict[str, Difference]:
    """Compare two models by a paired bootstrap: both get the same resamples, so the luck of the draw cancels."""

    def pairs(rows: Integers) -> dict[str, tuple[float, float]]:
        ours, theirs = new.where(rows).summary(), old.where(rows).summary()
        return {name: (a, b) for name, a in ours.items() if a is not None and (b := theirs[name]) is not None}

    intervals = bootstrap(lambda rows: {name: a - b for name, (a, b) in pairs(rows).items()}, len(new.truth))
    return {name: Difference(a, b, a - b, intervals[name]) for name, (a, b) in pairs(np.arange(len(new.truth))).items()}


def _intervals(scored: LabelledScores) -> dict[str, Interval]:
    """Bootstrap each metric, and use Wilson's interval where the bootstrap's has no width.

    If the memes hold no hit, or no mistake, then neither does any resample. That shows too few memes, not certainty.
    """
    rows, counts = len(scored.truth), Confusion.count(scored.truth, scored.flagged)
    rarer_class = min(counts.support, counts.mirrored().support, rows)
    trials = {
        "micro_f1": min(counts.support + counts.false_positives, rows),
        "auroc": rarer_class,
        "average_precision": min(counts.support, rows),
    }
    intervals = bootstrap(lambda resample: scored.where(resample).summary(), rows)
    for name, (low, high) in intervals.items():
        if low == high:
            count = trials.get(name, rows)
            intervals[name] = wilson(low * count, count)
    return intervals
