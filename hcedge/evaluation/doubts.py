"""Finding labels that are likely to be wrong.

A model agrees with the labels that it was trained on, including the wrong ones. So each meme's label is predicted
from its features by a regression that has seen every label except that one.
"""

from collections.abc import Sequence

import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.inference.towers import Features

# These are ridge penalties for features of unit variance, as multiples of the number of features.
_PENALTIES = np.logspace(-2, 2, 17)
_NEWTON_STEPS = 25
_LEAST_PER_CLASS = 20


def feature_row(features: Features) -> Floats:
    """Join the two towers' features of the view that stands for a meme."""
    return np.concatenate(list(features.first_view.values()))


def doubts(rows: Sequence[Floats], labels: Flags) -> Floats | None:
    """Return, for each meme, the probability that the other memes give to the opposite of its label.

    The result is None if the labels are too few to learn from, or if their mean predicts them as well as the features.
    """
    if min(labels.sum(), (~labels).sum()) < _LEAST_PER_CLASS:
        return None
    predicted = leave_one_out(np.array(rows, float), labels)
    if np.mean((labels - predicted) ** 2) >= labels.var():
        return None
    return np.asarray(np.abs(labels - _probabilities(predicted, labels)))


def leave_one_out(features: Floats, labels: Flags) -> Floats:
    """Predict each label by ridge regression on all the others, with the penalty that does this best.

    No refitting is needed. If the fit to all labels is H y, leaving meme i out divides its residual by 1 - H[i, i].
    With X'X = V diag(e) V', that matrix is H = 1/n + X V diag(1 / (e + penalty)) V' X'.
    """
    standard = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-6)
    spreads, axes = np.linalg.eigh(standard.T @ standard)
    rotated, centred = standard @ axes, (labels - labels.mean())[:, None]
    inverses = 1 / (spreads[:, None] + _PENALTIES * len(spreads))  # [width, penalties]
    fitted = rotated @ (inverses * (rotated.T @ centred))  # [memes, penalties]
    residuals = (centred - fitted) / (1 - 1 / len(labels) - rotated**2 @ inverses)
    return np.asarray(labels - residuals[:, np.square(residuals).sum(axis=0).argmin()])


def _probabilities(predicted: Floats, labels: Flags) -> Floats:
    """Fit a logistic curve by Newton's method (Platt scaling). A slight penalty keeps it finite if no label is off."""
    inputs, weights = np.column_stack([predicted - predicted.mean(), np.ones(len(labels))]), np.zeros(2)
    for _ in range(_NEWTON_STEPS):
        chances = 1 / (1 + np.exp(-inputs @ weights))
        curvature = (inputs.T * chances * (1 - chances)) @ inputs + 0.01 * np.eye(2)
        weights += np.linalg.solve(curvature, inputs.T @ (labels - chances) - 0.01 * weights)
    return np.asarray(chances)
