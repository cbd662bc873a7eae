"""Classification metrics, as fractions. They follow scikit-learn's definitions."""

import msgspec
import numpy as np

from hcedge.arrays import Flags, Floats


class Confusion(msgspec.Struct, frozen=True):
    true_negatives: int
    false_positives: int
    false_negatives: int
    true_positives: int

    @classmethod
    def count(cls, truth: Flags, flagged: Flags) -> "Confusion":
        return cls(*np.bincount(2 * truth.ravel() + flagged.ravel(), minlength=4).tolist())

    @property
    def rows(self) -> int:
        return self.true_negatives + self.false_positives + self.false_negatives + self.true_positives

    @property
    def accuracy(self) -> float:
        return (self.true_negatives + self.true_positives) / self.rows

    @property
    def weighted_f1(self) -> float:
        """Each class's F1, weighted by its share of the true labels."""
        wrong = self.false_positives + self.false_negatives
        classes = ((self.true_positives, self.false_negatives), (self.true_negatives, self.false_positives))
        return sum((hit + missed) * 2 * hit / (2 * hit + wrong) for hit, missed in classes if hit) / self.rows


def auroc(truth: Flags, scores: Floats) -> float | None:
    """The chance that a positive outscores a negative, with ties as half. None if a class is absent."""
    positives, negatives = scores[truth], np.sort(scores[~truth])
    if not len(positives) or not len(negatives):
        return None
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.sum() / (2 * len(positives) * len(negatives)))


def best_f1_threshold(truth: Flags, scores: Floats) -> float:
    """The threshold with the highest F1 on the positive class, midway between two scores."""
    levels = np.unique(scores)
    flagged = len(scores) - np.searchsorted(np.sort(scores), levels)
    hits = truth.sum() - np.searchsorted(np.sort(scores[truth]), levels)
    best = int(np.argmax(2 * hits / (flagged + truth.sum())))
    return float(levels[max(best - 1, 0) : best + 1].mean())
