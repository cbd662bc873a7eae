"""Turning logits into calibrated probabilities."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Platt:
    """sigmoid(slope * logit + intercept), with the cross-entropy that it leaves."""

    slope: float
    intercept: float
    loss: float

    @classmethod
    def fit(cls, logits: Tensor, truth: Tensor) -> "Platt":
        """Platt's targets, (n + 1) / (n + 2) for a class of n rows, keep the slope finite when the classes separate.

        The slope is an exponential, so calibration never turns the ranking over.
        """
        logits, truth = logits[~truth.isnan()].double(), truth[~truth.isnan()].double()
        if not len(truth):
            return cls(1, 0, 0)
        positives, negatives = truth.sum(), (1 - truth).sum()
        targets = torch.where(truth > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        centre, spread = logits.mean(), logits.std(correction=0).clamp(min=1e-6)
        standard = (logits - centre) / spread
        parameters = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        optimiser = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = functional.binary_cross_entropy_with_logits(parameters[0].exp() * standard + parameters[1], targets)
            value.backward()
            return value

        optimiser.step(loss)
        log_slope, intercept = parameters.detach()
        slope = log_slope.exp() / spread
        return cls(float(slope), float(intercept - slope * centre), loss().item())
