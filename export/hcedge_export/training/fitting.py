"""Fitting the head to frozen features, so that its scores are calibrated probabilities."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from hcedge.arrays import Flags
from hcedge.progress import progress
from hcedge.scoring import Features, pair_views
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.training.platt import Platt

_BATCH = 64
_WEIGHT_DECAY = 1e-4
_EPOCHS = 20
_MIN_STEPS = 1000  # a small set needs more passes
_AVERAGE_DECAY = 0.98
_FEATURE_DROPOUT = 0.5
_PROJECTION_BIAS = 0.5


@dataclass(frozen=True)
class Rows:
    """Every view of some memes, with the memes' labels."""

    image: Tensor  # [views, width]
    text: Tensor  # [views, width]
    counts: Tensor  # [memes]
    truth: Tensor  # [memes]

    @classmethod
    def of(cls, memes: Sequence[Features], truth: Flags) -> "Rows":
        image, text, counts = pair_views(memes)
        return cls(torch.tensor(image), torch.tensor(text), torch.tensor(counts), torch.tensor(truth).float())

    def first_views(self) -> "Rows":
        first = self.counts.cumsum(0) - self.counts
        return Rows(self.image[first], self.text[first], torch.ones_like(self.counts), self.truth)

    @torch.no_grad()
    def served_logits(self, head: nn.Module) -> Tensor:
        """Each meme's highest logit over its views."""
        batches = zip(self.image.split(1024), self.text.split(1024), strict=True)
        logits = torch.cat([head.eval()(image, text)[:, 0] for image, text in batches])
        return torch.segment_reduce(logits, "max", lengths=self.counts)


class _Conditioned(nn.Module):
    """The head with its inputs and its fusion scaled to about 1. Both scalings fold into its weights afterwards.

    The product of two unit vectors has entries near 1 / n, so the plain head spends most of its epochs growing its
    logits. A positive projection bias makes (a + b)(c + b) hold each modality alone from the first step.
    """

    def __init__(self, shape: HeadShape, rows: Rows) -> None:
        super().__init__()
        self.head = Head(shape)
        self.means = [features.mean(dim=0) for features in (rows.image, rows.text)]
        self.spreads = [max(float(x.var(dim=0).mean().sqrt()), 1e-3) for x in (rows.image, rows.text)]
        for projection in (self.head.image_projection, self.head.text_projection):
            projection.layers[-1].bias.data += _PROJECTION_BIAS

    def forward(self, *features: Tensor) -> Tensor:
        standard = (
            functional.dropout((x - mean) / spread, _FEATURE_DROPOUT, self.training)
            for x, mean, spread in zip(features, self.means, self.spreads, strict=True)
        )
        fused = self.head.fusion_dropout(self.head.fuse(*standard)) * self.head.shape.dim
        logits: Tensor = self.head.classifier(fused)
        return logits

    @torch.no_grad()
    def folded(self, platt: Platt) -> Head:
        """The plain head that gives this one's logits, calibrated."""
        head = copy.deepcopy(self.head).eval()
        projections = (head.image_projection, head.text_projection)
        for projection, mean, spread in zip(projections, self.means, self.spreads, strict=True):
            layer = projection.layers[0]
            layer.weight /= spread
            layer.bias.sub_(layer.weight @ mean)
        first, last = head.classifier.layers[0], head.classifier.layers[-1]
        first.weight *= head.shape.dim
        last.weight *= platt.slope
        last.bias.mul_(platt.slope).add_(platt.intercept)
        return head


def fit_head(shape: HeadShape, training: Rows, validation: Rows, seed: int) -> Head:
    """Keep the running average of the weights from the epoch with the least calibrated loss on validation.

    AUROC alone would not do: it is already high while every score is still below 0.5.
    """
    rows = training.first_views()
    epochs = max(_EPOCHS, math.ceil(_MIN_STEPS / math.ceil(len(rows.truth) / _BATCH)))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        learner = _Conditioned(shape, rows)
        average = AveragedModel(learner, multi_avg_fn=get_ema_multi_avg_fn(_AVERAGE_DECAY))
        rate = min(0.1 / shape.dim, 1e-3)  # the paper's 1e-4 at its width; narrow heads need more
        optimiser = torch.optim.AdamW(learner.parameters(), rate, weight_decay=_WEIGHT_DECAY, fused=True)
        least, best = np.inf, learner.head
        for _ in progress(range(epochs), "Fitting the head", unit="epoch"):
            for batch in torch.randperm(len(rows.truth)).split(_BATCH):
                logits = learner(rows.image[batch], rows.text[batch])[:, 0]
                optimiser.zero_grad()
                functional.binary_cross_entropy_with_logits(logits, rows.truth[batch]).backward()
                optimiser.step()
                average.update_parameters(learner)
            platt = Platt.fit(validation.served_logits(average), validation.truth)
            if platt.loss < least:
                least, best = platt.loss, average.module.folded(platt)  # type: ignore[operator]
    return best
