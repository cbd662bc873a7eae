"""Fitting the head to frozen features, by the default recipe or by the paper's."""

import copy
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from hcedge.evaluation.metrics import auroc, macro
from hcedge.host.progress import progress
from hcedge_export.errors import ModelError
from hcedge_export.model.head import Head, HeadShape
from hcedge_export.threads import limited_threads
from hcedge_export.training.blending import add_linear_path
from hcedge_export.training.platt import Platt
from hcedge_export.training.rows import CAPTION_DROPOUT, Rows

Recipe = Literal["default", "paper"]

_BATCH = 64
_EPOCHS = 20
_WEIGHT_DECAY = 1e-4
_PAPER_RATE, _PAPER_GRADIENT_CLIP = 1e-4, 0.1
# A smaller head's operations are so brief that threads mostly wait for each other. OpenMP spins as it waits, which
# makes the fit several times slower as soon as another process wants a core.
_THREADED_WEIGHTS = 10_000_000

# The default recipe's learning rate is the paper's at the paper's width of 1024, and higher for narrower heads.
_RATE_TIMES_WIDTH, _MAX_RATE = 0.1, 1e-3
_MIN_STEPS = 1000
_FEATURE_DROPOUT = 0.5
_PROJECTION_BIAS = 0.5
_MIN_SPREAD = 1e-3
_MIN_LABEL_RATE = 1e-3


def fit_head(shape: HeadShape, training: Rows, validation: Rows, seed: int, recipe: Recipe = "default") -> Head:
    """Fit a head to each training meme's first view. The default recipe's head also gets a linear path."""
    rows = training.first_views()
    with torch.random.fork_rng(devices=[]), limited_threads(1 if shape.weight_count < _THREADED_WEIGHTS else None):
        torch.manual_seed(seed)
        if recipe == "paper":
            return _descend(_PaperRecipe(shape), rows, validation)
        return add_linear_path(_descend(_DefaultRecipe(shape, rows), rows, validation), training, validation, seed)


class _PaperRecipe:
    """The published recipe keeps the epoch with the best validation AUROC, and does not calibrate it."""

    def __init__(self, shape: HeadShape) -> None:
        self.learner = Head(shape)
        self.rate, self.epochs, self.clip = _PAPER_RATE, _EPOCHS, _PAPER_GRADIENT_CLIP

    def candidate(self, validation: Rows) -> tuple[float, Head]:
        """Return a cost to minimise over the epochs, and a copy of the head as it is now."""
        logits = validation.served_logits(self.learner)
        quality = macro(auroc, validation.main_truth, logits[:, : validation.main].numpy())
        return -(quality or 0), copy.deepcopy(self.learner)


class _DefaultRecipe:
    """This recipe keeps the epoch with the least calibrated validation loss.

    Choosing by AUROC is not enough, because AUROC is already high while every score is still below 0.5.
    """

    def __init__(self, shape: HeadShape, rows: Rows) -> None:
        self.learner = _Conditioned(shape, rows)
        self.rate, self.clip = min(_RATE_TIMES_WIDTH / shape.dim, _MAX_RATE), None
        self.epochs = max(_EPOCHS, math.ceil(_MIN_STEPS / math.ceil(len(rows.truth) / _BATCH)))

    def candidate(self, validation: Rows) -> tuple[float, Head]:
        """The main outputs share one calibration and the auxiliary ones another, as a rare label cannot fit its own."""
        logits, truth = validation.served_logits(self.learner), validation.truth
        calibrations = [(part, Platt.fit(logits[:, part], truth[:, part])) for part in validation.output_groups]
        return calibrations[0][1].loss, self.learner.folded(calibrations)


class _Conditioned(nn.Module):
    """The head with its inputs and its fusion scaled to about 1. Both scalings fold into its weights afterwards.

    The product of two unit vectors has entries near 1 / n, so the plain head spends most of its epochs growing its
    logits. With a positive projection bias b, the product (image + b)(text + b) has a term for each modality alone
    from the first step. Dropout on the features keeps the head from memorising a few thousand memes.
    """

    def __init__(self, shape: HeadShape, rows: Rows) -> None:
        super().__init__()
        self.head = Head(shape)
        self.means = [features.mean(dim=0) for features in (rows.image, rows.text)]
        self.spreads = [max(float(x.var(dim=0).mean().sqrt()), _MIN_SPREAD) for x in (rows.image, rows.text)]
        self.no_caption = rows.no_caption
        self.feature_dropout = nn.Dropout(_FEATURE_DROPOUT)
        with torch.no_grad():
            even = torch.full((1, shape.dim), shape.dim**-0.5)
            self.gain = self.head.fuse(even, even)[0].reciprocal().nan_to_num(posinf=0)
            for projection in (self.head.image_projection, self.head.text_projection):
                projection.layers[-1].bias.add_(_PROJECTION_BIAS)
            label_rates = rows.truth.nanmean(dim=0).nan_to_num(0.5)
            self.head.classifier.layers[-1].bias.copy_(label_rates.logit(eps=_MIN_LABEL_RATE))

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        if self.training and self.no_caption is not None:
            text = torch.where(torch.rand(len(text), 1) < CAPTION_DROPOUT, self.no_caption, text)
        features = image, text
        standard = [(x - mean) / spread for x, mean, spread in zip(features, self.means, self.spreads, strict=True)]
        fused = self.head.fuse(*self.head.project(*map(self.feature_dropout, standard)))
        return self.head.classifier.forward(self.head.fusion_dropout(fused) * self.gain)

    @torch.no_grad()
    def folded(self, calibrations: Sequence[tuple[slice, Platt]]) -> Head:
        """Return the plain head that gives this one's logits after calibration."""
        head = copy.deepcopy(self.head)
        projections = (head.image_projection, head.text_projection)
        for projection, mean, spread in zip(projections, self.means, self.spreads, strict=True):
            layer = projection.layers[0]
            layer.weight /= spread
            layer.bias.sub_(layer.weight @ mean)
        head.classifier.layers[0].weight.mul_(self.gain)
        for outputs, platt in calibrations:
            platt.fold_into(head.classifier.layers[-1], outputs)
        return head


def _descend(recipe: _DefaultRecipe | _PaperRecipe, rows: Rows, validation: Rows) -> Head:
    """Run AdamW for the recipe's epochs, and return the best of the heads that it offers after each."""
    parameters = list(recipe.learner.parameters())
    optimiser = torch.optim.AdamW(parameters, recipe.rate, weight_decay=_WEIGHT_DECAY, fused=True)
    best: tuple[float, Head] | None = None
    for _ in progress(range(recipe.epochs), "Fitting the head", unit="epoch"):
        recipe.learner.train()
        for batch in torch.randperm(len(rows.truth)).split(_BATCH):
            logits = recipe.learner(rows.image[batch], rows.text[batch])
            loss = _loss(logits, rows.truth[batch], rows.weights[batch], rows.main)
            if not loss.isfinite():
                raise ModelError("training failed because its loss is not a finite number, so no model was written")
            loss.backward()
            if recipe.clip:
                nn.utils.clip_grad_norm_(parameters, recipe.clip)
            optimiser.step()
            optimiser.zero_grad()
        best = min(filter(None, (best, recipe.candidate(validation))), key=lambda candidate: candidate[0])
    assert best is not None
    return best[1].eval()


def _loss(logits: Tensor, truth: Tensor, weights: Tensor, main: int) -> Tensor:
    """Add the main outputs' mean cross-entropy to that of each auxiliary output, on the memes that have a label."""
    cells = functional.binary_cross_entropy_with_logits(logits, truth.nan_to_num(), reduction="none")
    cells = cells * ~truth.isnan() * weights[:, None]
    return cells[:, :main].mean() + cells[:, main:].mean(dim=0).sum()
