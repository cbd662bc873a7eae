"""Choosing a threshold for a target, and tabulating what each threshold does."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.errors import HcedgeError
from hcedge.evaluation.metrics import Confusion, sweep

_TARGETS = {"precision": "precision", "recall": "recall", "fpr": "false-positive rate", "flag_rate": "flag rate"}
_TABULATED = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


class UnreachableTargetError(HcedgeError):
    """No threshold that flags anything meets the target. `nearest` is the threshold that comes closest."""

    def __init__(self, message: str, nearest: float) -> None:
        super().__init__(message)
        self.nearest = nearest


@dataclass(frozen=True)
class OperatingPoint:
    """A fixed threshold, the best F1, or a target for the precision, recall, false-positive rate or flag rate."""

    kind: str
    value: float = 0

    @classmethod
    def parse(cls, text: str | float) -> "OperatingPoint":
        if text == "f1":
            return cls("f1")
        kind, _, number = str(text).rpartition("=")
        try:
            if kind in ("", *_TARGETS) and 0 <= float(number) <= 1:
                return cls(kind or "fixed", float(number))
        except ValueError:
            pass
        forms = ", ".join(f"{target}=X" for target in _TARGETS)
        raise HcedgeError(f"cannot read the threshold {text!r}. Give f1, or one of X, {forms}, with X from 0 to 1")

    @property
    def needs_labels(self) -> bool:
        return self.kind not in ("fixed", "flag_rate")

    def choose(self, truth: Flags, scores: Floats) -> float:
        """Return the threshold for scores [memes, outputs]. `truth` is read only if the target needs labels.

        A multi-label model's labels are pooled and share the threshold, because most have too few memes of their own.
        A target is met with the highest recall that it allows, and a recall target with the fewest flags.

        Raises:
            UnreachableTargetError: Only a threshold that catches nothing would meet the target.
        """
        if self.kind == "fixed":
            return self.value
        if self.kind == "flag_rate":  # A meme is flagged by its highest score, and every flag counts as a catch.
            truth, scores = np.ones(len(scores), bool), scores.reshape(len(scores), -1).max(axis=1)
        elif truth.all() or not truth.any():
            raise HcedgeError(f"choosing a threshold by {self.kind} needs memes of both classes")
        levels, hits, flagged = sweep(truth.ravel(), scores.ravel().astype(float))

        def threshold(level: np.intp) -> float:
            return float(levels[level : level + 2].mean())  # Midway to the next score is clear of any rounding.

        if self.kind == "f1":
            return threshold(np.argmax(2 * hits / (flagged + hits[-1])))
        if self.kind == "recall":
            return threshold(np.argmax(hits / hits[-1] >= self.value))
        if self.kind == "precision":
            reached = hits / flagged
            shortfall = self.value - reached
        else:
            reached = (flagged - hits) / np.sum(~truth) if self.kind == "fpr" else flagged / len(truth)
            shortfall = reached - self.value
        shortfall = np.where(hits > 0, np.maximum(shortfall, 0), np.inf)
        best = np.argmax(hits * (shortfall == shortfall.min()))
        if shortfall[best] > 0:
            recall = f" and a recall of {hits[best] / hits[-1]:.3g}" if self.needs_labels else ""
            raise UnreachableTargetError(
                f"{self.kind}={self.value:g} is out of reach. The nearest is the threshold "
                f"{threshold(best):.6g}, with a {_TARGETS[self.kind]} of {reached[best]:.3g}{recall}",
                threshold(best),
            )
        return threshold(best)


class ThresholdFigures(msgspec.Struct):
    """What one threshold does. A rate is None if there is no meme to measure it on."""

    threshold: float
    precision: float | None
    recall: float | None
    false_positive_rate: float | None
    flag_rate: float
    """The share of memes that have any flag. The other rates pool the labels of a multi-label model."""


def threshold_table(truth: Flags, scores: Floats, also: Iterable[float] = ()) -> list[ThresholdFigures]:
    """Measure round thresholds, and those in `also`, on labels and scores [memes, outputs]."""

    def measure(threshold: float) -> ThresholdFigures:
        flagged = scores >= threshold
        counts = Confusion.count(truth, flagged)
        return ThresholdFigures(
            threshold=threshold,
            precision=counts.precision if flagged.any() else None,
            recall=counts.recall if counts.support else None,
            false_positive_rate=counts.false_positive_rate,
            flag_rate=float(flagged.any(axis=1).mean()),
        )

    return [measure(threshold) for threshold in sorted({*_TABULATED, *also})]
