"""Logistic regression on both towers' features, with its regularisation chosen by cross-validation."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from hcedge.arrays import Flags, Floats
from hcedge.evaluation.metrics import auroc, macro
from hcedge_export.training.rows import CAPTION_DROPOUT

# This is scikit-learn's C, the inverse of the L2 penalty, from the strongest penalty to the weakest.
_INVERSE_PENALTIES = np.logspace(-4.5, 0, 10).tolist()
_SHARING = (0, 0.25, 0.5, 1)
_CAPTION_SHARES = [1 - CAPTION_DROPOUT, CAPTION_DROPOUT]
_FOLDS = 5
_MIN_MEMES_PER_CLASS = 3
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
        searches = [_choose_penalty(standard, labels, weights, folds) for labels in truth.T]
        fits = [_fit(standard, labels, weights, best) for labels, (best, _) in zip(truth.T, searches, strict=True)]
    weight, bias = np.vstack([fit.weight for fit in fits]), np.concatenate([fit.bias for fit in fits])
    if main > 1:
        held_out = np.column_stack([logits for _, logits in searches[:main]])
        weight[:main] += _choose_sharing(held_out, truth[:, :main] > 0, folds) * weight[:main].mean(axis=0)
    weight /= spread
    return Regression(weight, bias - weight @ mean)


def _choose_penalty(features: Floats, labels: Floats, weights: Floats, folds: list[Flags]) -> tuple[float, Floats]:
    """Weaken the penalty until the held-out cross-entropy stops falling. Return the best, with its held-out logits."""
    best, least = (_INVERSE_PENALTIES[0], np.zeros(len(labels))), np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        logits = np.zeros(len(labels))
        for held in folds:
            fit = _fit(features[~held], labels[~held], weights[~held], inverse_penalty)
            logits[held] = fit.logits(features[held, 0])[:, 0]
        loss = np.nansum(np.logaddexp(0, logits) - labels * logits)
        if loss >= least:
            break
        best, least = (inverse_penalty, logits), loss
    return best


def _choose_sharing(held_out_logits: Floats, truth: Flags, folds: list[Flags]) -> float:
    """Choose by AUROC within each fold, because the folds' intercepts differ by more than a rare label's logits."""

    def quality(share: float) -> float:
        logits = held_out_logits + share * held_out_logits.mean(axis=1, keepdims=True)
        return sum(macro(auroc, truth[held], logits[held]) or 0 for held in folds)

    return max(_SHARING, key=quality)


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
