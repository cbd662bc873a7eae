"""Logistic regression on both towers' features, with its regularisation chosen by cross-validation."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from hcedge.arrays import Flags, Floats
from hcedge.evaluation.metrics import summary
from hcedge.evaluation.thresholds import OperatingPoint
from hcedge_export.training.platt import Platt
from hcedge_export.training.rows import CAPTION_DROPOUT

# This is scikit-learn's C, the inverse of the L2 penalty, from the strongest penalty to the weakest.
_INVERSE_PENALTIES = np.logspace(-4.5, 0, 10).tolist()
_SHARING = (0, 0.5, 1)
_CAPTION_SHARES = [1 - CAPTION_DROPOUT, CAPTION_DROPOUT]
_FOLDS = 5
_MIN_MEMES_PER_CLASS = 3
_MIN_MEMES_TO_CALIBRATE = 50
_MAX_ITERATIONS = 200
_MIN_SPREAD = 1e-3


@dataclass(frozen=True)
class Regression:
    weight: Floats  # [outputs, width]
    bias: Floats  # [outputs]

    def logits(self, features: Floats) -> Floats:
        return features @ self.weight.T + self.bias


def fit_regression(
    features: Floats, truth: Floats, weights: Floats, main: int, seed: int, captionless: Floats | None = None
) -> Regression:
    """Fit each output of `truth` [memes, outputs] on the memes where it is not NaN. The first `main` have no NaN.

    `captionless` has the same memes' features with the empty caption, which take a share of each meme's weight.

    Related labels have much in common, and a label with a handful of memes cannot learn that alone. So with several
    main outputs, a share of their mean weights is added to each one's own.
    """
    mean, spread = features.mean(axis=0), np.maximum(features.std(axis=0), _MIN_SPREAD)
    forms, shares = ([features], [1.0]) if captionless is None else ([features, captionless], _CAPTION_SHARES)
    standard, weights = (np.stack(forms, axis=1) - mean) / spread, np.outer(weights, shares)
    order = np.random.default_rng(seed).permutation(len(features))
    folds = [order % _FOLDS == fold for fold in range(min(_FOLDS, len(features)))]
    # The fits are many and small, so more BLAS threads would mostly wait for each other.
    with threadpool_limits(1, "blas"), warnings.catch_warnings():
        # Only a very weak penalty reaches the iteration limit, and cross-validation judges that fit like any other.
        warnings.simplefilter("ignore", ConvergenceWarning)
        fits, held_out = zip(*(_fit_tuned(standard, labels, weights, folds) for labels in truth.T), strict=True)
    weight, bias = np.vstack([fit.weight for fit in fits]), np.concatenate([fit.bias for fit in fits])
    if main > 1:
        sharing = _choose_sharing(np.column_stack(held_out[:main]), truth[:, :main] > 0)
        weight[:main] += sharing * weight[:main].mean(axis=0)
    weight /= spread
    return Regression(weight, bias - weight @ mean)


def _fit_tuned(features: Floats, labels: Floats, weights: Floats, folds: list[Flags]) -> tuple[Regression, Floats]:
    """Weaken the penalty until the held-out cross-entropy stops falling. Return the best fit and its held-out logits.

    A stronger penalty often ranks better, and loses only because its scores are too timid. So if each class has enough
    memes, the penalties are compared once more after Platt scaling of their held-out logits.
    """
    tried: dict[float, Floats] = {}
    least = np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        logits = np.zeros(len(labels))
        for held in folds:
            fit = _fit(features[~held], labels[~held], weights[~held], inverse_penalty)
            logits[held] = fit.logits(features[held, 0])[:, 0]
        loss = np.nansum(weights[:, 0] * (np.logaddexp(0, logits) - labels * logits))
        if loss >= least:
            break
        tried[inverse_penalty], least = logits, loss
    best, platt = max(tried), Platt(1, 0, 0)
    if min(np.sum(labels == 1), np.sum(labels == 0)) >= _MIN_MEMES_TO_CALIBRATE:
        rows = torch.tensor(labels), torch.tensor(weights[:, 0])
        scalings = {key: Platt.fit(torch.tensor(logits), *rows) for key, logits in tried.items()}
        best, platt = min(scalings.items(), key=lambda item: item[1].loss)
    fit = _fit(features, labels, weights, best)
    scaled = Regression(platt.slope * fit.weight, platt.slope * fit.bias + platt.intercept)
    return scaled, platt.slope * tried[best] + platt.intercept


def _choose_sharing(held_out_logits: Floats, truth: Flags) -> float:
    """Choose by the micro and macro F1 at the threshold that `train` would give the model."""

    def quality(share: float) -> float:
        logits = held_out_logits + share * held_out_logits.mean(axis=1, keepdims=True)
        figures = summary(truth, logits, logits >= OperatingPoint("f1").meet(truth, logits).threshold)
        return sum(figures[name] or 0 for name in ("micro_f1", "macro_f1"))

    return max(_SHARING if truth.any() and not truth.all() else [0], key=quality)


def _fit(features: Floats, labels: Floats, weights: Floats, inverse_penalty: float) -> Regression:
    """Fit one output to features [memes, forms, width] with weights [memes, forms].

    If a class has next to no memes, learn only its rate, which Laplace's rule keeps above 0.
    """
    positives, negatives = np.sum(labels == 1), np.sum(labels == 0)
    if min(positives, negatives) < _MIN_MEMES_PER_CLASS:
        rate_logit = np.log((positives + 1) / (negatives + 1))
        return Regression(np.zeros_like(features[:1, 0]), np.array([rate_logit], features.dtype))
    known, (_, forms, width) = ~np.isnan(labels), features.shape
    regression = LogisticRegression(C=inverse_penalty, max_iter=_MAX_ITERATIONS)
    regression.fit(features[known].reshape(-1, width), labels[known].repeat(forms), weights[known].ravel())
    return Regression(regression.coef_, regression.intercept_)
