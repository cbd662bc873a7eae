"""Classification metrics, as fractions. They follow scikit-learn's definitions, with 0 for 0 / 0."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from hcedge.arrays import Flags, Floats, Integers


class Confusion(msgspec.Struct, frozen=True):
    true_negatives: int
    false_positives: int
    false_negatives: int
    true_positives: int

    @classmethod
    def count(cls, truth: Flags, flagged: Flags) -> "Confusion":
        return cls(*np.bincount(2 * truth.ravel() + flagged.ravel(), minlength=4).tolist())

    @property
    def support(self) -> int:
        return self.true_positives + self.false_negatives

    @property
    def precision(self) -> float:
        return self.true_positives / max(self.true_positives + self.false_positives, 1)

    @property
    def recall(self) -> float:
        return self.true_positives / max(self.support, 1)

    @property
    def false_positive_rate(self) -> float | None:
        negatives = self.true_negatives + self.false_positives
        return self.false_positives / negatives if negatives else None

    @property
    def f1(self) -> float:
        return 2 * self.true_positives / max(self.support + self.true_positives + self.false_positives, 1)

    def mirrored(self) -> "Confusion":
        """Return the counts with the negative class taken as the positive one."""
        return Confusion(self.true_positives, self.false_negatives, self.false_positives, self.true_negatives)


def classes(truth: Flags, flagged: Flags) -> list[Confusion]:
    """Count each label of [memes, outputs]. With one output, count its negative and its positive class."""
    counts = [Confusion.count(*columns) for columns in zip(truth.T, flagged.T, strict=True)]
    return counts if len(counts) > 1 else [counts[0].mirrored(), counts[0]]


def summary(truth: Flags, scores: Floats, flagged: Flags) -> dict[str, float | None]:
    """Compute the headline metrics of [memes, outputs]. A metric that these memes leave undefined is None.

    For multi-label, accuracy asks for every label to be right, and AUROC and average precision are means over the
    labels that have them.
    """
    counts = classes(truth, flagged)
    # scikit-learn averages over every label, but only over those of two classes that occur.
    averaged = counts if truth.shape[1] > 1 else [c for c in counts if c.support or c.false_positives]
    return {
        "accuracy": float(np.all(truth == flagged, axis=1).mean()),
        "weighted_f1": sum(c.support * c.f1 for c in counts) / max(sum(c.support for c in counts), 1),
        "macro_f1": sum(c.f1 for c in averaged) / len(averaged),
        **({"micro_f1": Confusion.count(truth, flagged).f1} if truth.shape[1] > 1 else {}),
        "auroc": macro(auroc, truth, scores),
        "average_precision": macro(average_precision, truth, scores),
    }


def macro(metric: Callable[[Flags, Floats], float | None], truth: Flags, scores: Floats) -> float | None:
    values: Sequence[float] = [value for value in map(metric, truth.T, scores.T) if value is not None]
    return sum(values) / len(values) if values else None


def auroc(truth: Flags, scores: Floats) -> float | None:
    """Return the chance that a positive outscores a negative, counting ties as half, or None if a class is absent."""
    positives, negatives = scores[truth], np.sort(scores[~truth])
    if not len(positives) or not len(negatives):
        return None
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.sum() / (2 * len(positives) * len(negatives)))


def average_precision(truth: Flags, scores: Floats) -> float | None:
    if not truth.any():
        return None
    _, hits, flagged = sweep(truth, scores)
    return float(np.sum(np.diff(hits, prepend=0) * hits / flagged) / hits[-1])


def sweep(truth: Flags, scores: Floats) -> tuple[Floats, Integers, Integers]:
    """Return each distinct score from the highest down, with how many positives and how many memes reach it."""
    order = np.argsort(-scores)
    ranked = scores[order]
    last = np.append(np.flatnonzero(np.diff(ranked)), len(ranked) - 1)
    return ranked[last], truth[order].cumsum()[last], last + 1
