"""Fitting the head to frozen features."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from hcedge.arrays import Floats
from hcedge.evaluation.metrics import auroc, macro
from hcedge.host.progress import progress
from hcedge.inference.towers import Features, pair_views
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.training.platt import Platt

_BATCH = 64
_EPOCHS = 20
_WEIGHT_DECAY = 1e-4


@dataclass(frozen=True)
class Rows:
    """Every view of some memes, with the memes' labels."""

    image: Tensor  # [views, width]
    text: Tensor  # [views, width]
    counts: Tensor  # [memes]
    truth: Tensor  # [memes, outputs], with NaN where it is not known
    main: int = 1
    """How many outputs come before the auxiliary ones."""

    @classmethod
    def of(cls, memes: Sequence[Features], truth: Floats, main: int = 1) -> "Rows":
        image, text, counts = pair_views(memes)
        return cls(torch.tensor(image), torch.tensor(text), torch.tensor(counts), torch.tensor(truth).float(), main)

    def first_views(self) -> "Rows":
        first = self.counts.cumsum(0) - self.counts
        return Rows(self.image[first], self.text[first], torch.ones_like(self.counts), self.truth, self.main)

    @torch.no_grad()
    def served_logits(self, head: nn.Module) -> Tensor:
        """Each meme's highest logits over its views."""
        batches = zip(self.image.split(_BATCH), self.text.split(_BATCH), strict=True)
        logits = torch.cat([head.eval()(image, text) for image, text in batches])
        return torch.segment_reduce(logits, "max", lengths=self.counts)


class _PaperRecipe:
    """As published: the weights of the epoch with the best validation AUROC, uncalibrated."""

    def __init__(self, shape: HeadShape, rows: Rows) -> None:
        self.learner = Head(shape)
        self.rate, self.epochs, self.clip = 1e-4, _EPOCHS, 0.1

    def after_step(self) -> None:
        """Nothing is averaged."""

    def candidate(self, validation: Rows) -> tuple[float, Head]:
        main = slice(validation.main)
        logits = validation.served_logits(self.learner)
        quality = macro(auroc, validation.truth[:, main].bool().numpy(), logits[:, main].numpy())
        return -(quality or 0), copy.deepcopy(self.learner)


class _DefaultRecipe:
    """A running average of the weights, from the epoch with the least validation loss after calibration.

    AUROC alone would not do: it is already high while every score is still below 0.5.
    """

    def __init__(self, shape: HeadShape, rows: Rows) -> None:
        self.learner = _Conditioned(shape, rows)
        self.rate, self.clip = min(0.1 / shape.dim, 1e-3), None  # the paper's rate at its width; narrow heads need more
        self.epochs = max(_EPOCHS, math.ceil(1000 / math.ceil(len(rows.truth) / _BATCH)))  # at least 1,000 steps
        self._average = AveragedModel(self.learner, multi_avg_fn=get_ema_multi_avg_fn(0.98))

    def after_step(self) -> None:
        self._average.update_parameters(self.learner)

    def candidate(self, validation: Rows) -> tuple[float, Head]:
        """The main outputs share one calibration and the auxiliary ones another: a rare label cannot fit its own."""
        logits, truth = validation.served_logits(self._average), validation.truth
        parts = (slice(validation.main), slice(validation.main, None))
        calibrations = [(part, Platt.fit(logits[:, part], truth[:, part])) for part in parts]
        return calibrations[0][1].loss, self._average.module.folded(calibrations)  # type: ignore[operator]


RECIPES: dict[str, type[_DefaultRecipe | _PaperRecipe]] = {"default": _DefaultRecipe, "paper": _PaperRecipe}


class _Conditioned(nn.Module):
    """The head with its inputs and its fusion scaled to about 1. Both scalings fold into its weights afterwards.

    The product of two unit vectors has entries near 1 / n, so the plain head spends most of its epochs growing its
    logits. A positive projection bias makes (a + b)(c + b) hold each modality alone from the first step. Dropping
    features is what keeps a few thousand memes from being learnt by heart.
    """

    def __init__(self, shape: HeadShape, rows: Rows) -> None:
        super().__init__()
        self.head = Head(shape)
        self.means = [features.mean(dim=0) for features in (rows.image, rows.text)]
        self.spreads = [max(float(x.var(dim=0).mean().sqrt()), 1e-3) for x in (rows.image, rows.text)]
        self.feature_dropout = nn.Dropout(0.7)
        with torch.no_grad():
            even = torch.full((1, shape.dim), shape.dim**-0.5)
            self.gain = self.head.fuse(even, even)[0].reciprocal().nan_to_num(posinf=0)
            for projection in (self.head.image_projection, self.head.text_projection):
                projection.layers[-1].bias.add_(0.5)
            self.head.classifier.layers[-1].bias.copy_(rows.truth.nanmean(dim=0).nan_to_num(0.5).logit(eps=1e-3))

    def forward(self, *features: Tensor) -> Tensor:
        standard = [(x - mean) / spread for x, mean, spread in zip(features, self.means, self.spreads, strict=True)]
        fused = self.head.fuse(*self.head.project(*map(self.feature_dropout, standard)))
        return self.head.classifier.forward(self.head.fusion_dropout(fused) * self.gain)

    @torch.no_grad()
    def folded(self, calibrations: Sequence[tuple[slice, Platt]]) -> Head:
        """The plain head that gives this one's logits, calibrated."""
        head = copy.deepcopy(self.head)
        projections = (head.image_projection, head.text_projection)
        for projection, mean, spread in zip(projections, self.means, self.spreads, strict=True):
            layer = projection.layers[0]
            layer.weight /= spread
            layer.bias.sub_(layer.weight @ mean)
        first, last = head.classifier.layers[0], head.classifier.layers[-1]
        first.weight.mul_(self.gain)
        for outputs, platt in calibrations:
            last.weight[outputs] *= platt.slope
            last.bias[outputs] = last.bias[outputs] * platt.slope + platt.intercept
        return head


def fit_head(shape: HeadShape, training: Rows, validation: Rows, seed: int, recipe: str = "default") -> Head:
    rows = training.first_views()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        plan = RECIPES[recipe](shape, rows)
        parameters = list(plan.learner.parameters())
        optimiser = torch.optim.AdamW(parameters, plan.rate, weight_decay=_WEIGHT_DECAY, fused=True)
        best: tuple[float, Head] | None = None
        for _ in progress(range(plan.epochs), "Fitting the head", unit="epoch"):
            plan.learner.train()
            for batch in torch.randperm(len(rows.truth)).split(_BATCH):
                _loss(plan.learner(rows.image[batch], rows.text[batch]), rows.truth[batch], rows.main).backward()
                if plan.clip:
                    nn.utils.clip_grad_norm_(parameters, plan.clip)
                optimiser.step()
                optimiser.zero_grad()
                plan.after_step()
            best = min(filter(None, (best, plan.candidate(validation))), key=lambda candidate: candidate[0])
    return best[1].eval()  # type: ignore[index]


def _loss(logits: Tensor, truth: Tensor, main: int) -> Tensor:
    """The main outputs' mean cross-entropy, plus that of each auxiliary output on the memes that have it."""
    cells = functional.binary_cross_entropy_with_logits(logits, truth.nan_to_num(), reduction="none") * ~truth.isnan()
    return cells[:, :main].mean() + cells[:, main:].mean(dim=0).sum()
