"""Logistic regression on both towers' features, with its regularisation chosen by cross-validation."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from hcedge.arrays import Flags, Floats
from hcedge.evaluation.metrics import auroc, macro

# This is scikit-learn's C, the inverse of the L2 penalty, from the strongest penalty to the weakest.
_INVERSE_PENALTIES = np.logspace(-4.5, 0, 10).tolist()
_SHARING = (0, 0.25, 0.5, 1)
_FOLDS = 5
_MAX_ITERATIONS = 200
_MIN_SPREAD = 1e-3


@dataclass(frozen=True)
class Regression:
    weight: Floats  # [outputs, width]
    bias: Floats  # [outputs]

    def logits(self, features: Floats) -> Floats:
        return features @ self.weight.T + self.bias

    def shared(self, amount: float, main: int) -> "Regression":
        """Add `amount` of the main outputs' mean weights to each of them.

        Related labels have much in common, and a label with a handful of memes cannot learn that alone.
        """
        weight = self.weight.copy()
        weight[:main] += amount * weight[:main].mean(axis=0)
        return Regression(weight, self.bias)


def fit_regression(features: Floats, truth: Floats, weights: Floats, main: int, seed: int) -> Regression:
    """Fit each output of `truth` [memes, outputs] on the memes where it is not NaN. The first `main` have no NaN.

    All outputs get the same penalty, because a rare label has too few memes to choose its own.
    """
    mean, spread = features.mean(axis=0), np.maximum(features.std(axis=0), _MIN_SPREAD)
    standard = (features - mean) / spread
    order = np.random.default_rng(seed).permutation(len(features))
    folds = [order % _FOLDS == fold for fold in range(min(_FOLDS, len(features)))]
    # The fits are many and small, so more BLAS threads would mostly wait for each other.
    with threadpool_limits(1, "blas"), warnings.catch_warnings():
        # Only a very weak penalty reaches the iteration limit, and cross-validation judges that fit like any other.
        warnings.simplefilter("ignore", ConvergenceWarning)
        inverse_penalty, fold_fits = _choose_penalty(standard, truth, weights, folds)
        fit = _fit(standard, truth, weights, inverse_penalty)

    def held_out_auroc(amount: float) -> float:
        return sum(
            macro(auroc, truth[held, :main] > 0, fold_fit.shared(amount, main).logits(standard[held])[:, :main]) or 0
            for held, fold_fit in zip(folds, fold_fits, strict=True)
        )

    if main > 1:
        fit = fit.shared(max(_SHARING, key=held_out_auroc), main)
    weight = fit.weight / spread
    return Regression(weight, fit.bias - weight @ mean)


def _choose_penalty(
    features: Floats, truth: Floats, weights: Floats, folds: list[Flags]
) -> tuple[float, list[Regression]]:
    """Weaken the penalty until the held-out cross-entropy stops falling. Return the best, and its fit of each fold."""
    best: tuple[float, list[Regression]] = (_INVERSE_PENALTIES[0], [])
    least = np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        fits = [_fit(features[~held], truth[~held], weights[~held], inverse_penalty) for held in folds]
        logits = np.empty(truth.shape)
        for held, fit in zip(folds, fits, strict=True):
            logits[held] = fit.logits(features[held])
        loss = np.nansum(np.logaddexp(0, logits) - truth * logits)
        if loss >= least:
            break
        best, least = (inverse_penalty, fits), loss
    return best


def _fit(features: Floats, truth: Floats, weights: Floats, inverse_penalty: float) -> Regression:
    fit = Regression(np.zeros((truth.shape[1], features.shape[1]), np.float32), np.zeros(truth.shape[1], np.float32))
    for output, labels in enumerate(truth.T):
        known = ~np.isnan(labels)
        positives, negatives = np.sum(labels == 1), np.sum(labels == 0)
        if positives and negatives:
            regression = LogisticRegression(C=inverse_penalty, max_iter=_MAX_ITERATIONS)
            regression.fit(features[known], labels[known], sample_weight=weights[known])
            fit.weight[output], fit.bias[output] = regression.coef_[0], regression.intercept_[0]
        else:  # With one class there is only a rate to learn, and Laplace's rule keeps its logit finite.
            fit.bias[output] = np.log((positives + 1) / (negatives + 1))
    return fit
