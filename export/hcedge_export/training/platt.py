"""Platt scaling, which turns logits into calibrated probabilities."""

import math
from dataclasses import dataclass

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

_SMALLEST_SLOPE = 1e-3
_MIN_SPREAD = 1e-6


@dataclass(frozen=True)
class Platt:
    """The calibration sigmoid(slope * logit + intercept), and its cross-entropy on the memes it was fitted to."""

    slope: float
    intercept: float
    loss: float

    @classmethod
    def fit(cls, logits: Tensor, truth: Tensor, weights: Tensor | None = None) -> "Platt":
        """Platt's targets, (n + 1) / (n + 2) for a class of n rows, keep the slope finite when the classes separate.

        The slope stays positive, so calibration never reverses the ranking.
        """
        weights = torch.ones_like(truth) if weights is None else weights
        logits, truth, weights = (values[~truth.isnan()].double() for values in (logits, truth, weights))
        if not len(truth):
            return cls(1, 0, 0)
        positives, negatives = truth.sum(), (1 - truth).sum()
        targets = torch.where(truth > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        centre, spread = logits.mean(), logits.std(correction=0).clamp(min=_MIN_SPREAD)
        standard = (logits - centre) / spread
        # A soft target is the same as one row of each class, weighted by the target and by its complement.
        fitted = LogisticRegression(C=math.inf, tol=1e-10).fit(
            standard.repeat(2)[:, None],
            [1] * len(truth) + [0] * len(truth),
            torch.cat([targets, 1 - targets]) * weights.repeat(2),
        )
        slope, intercept = max(float(fitted.coef_[0, 0]), _SMALLEST_SLOPE), float(fitted.intercept_[0])
        loss = functional.binary_cross_entropy_with_logits(slope * standard + intercept, targets, weights)
        return cls(float(slope / spread), float(intercept - slope / spread * centre), float(loss))

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear, outputs: slice) -> None:
        """Change a last layer so that these outputs come out calibrated."""
        layer.weight[outputs] *= self.slope
        layer.bias[outputs] = layer.bias[outputs] * self.slope + self.intercept
