"""Blending a fitted fusion head with logistic regression, which ranks better when a label has few memes."""

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from hcedge_export.model.head import Head
from hcedge_export.training.linear import fit_regression
from hcedge_export.training.rows import Rows

# The fusion always keeps a small share, so that `explain` has interactions to read.
_FUSION_SHARES = torch.tensor([0.05, 0.25, 0.5, 0.75, 1])
_SHARE_PENALTY = 6  # in nats of summed validation loss, for a share of 1
_LARGEST_OFFSET, _OFFSET_PRECISION = 32.0, 1e-4


@torch.no_grad()
def add_linear_path(fusion: Head, training: Rows, validation: Rows, seed: int) -> Head:
    """Return a head whose logits are `s * fusion + (1 - s) * regression`, with a share s for each output.

    Each path's mean score on the training memes is set to their share of positives. Validation memes are fewer and
    are often drawn differently, so an intercept from them would move every score by their bias.
    """
    rows = training.first_views()
    features, captionless = (torch.cat([r.image, r.text], dim=1).numpy() for r in (rows, rows.without_captions()))
    regression = fit_regression(features, rows.truth.numpy(), rows.weights.numpy(), rows.main, seed, captionless)
    head = Head(msgspec.structs.replace(fusion.shape, linear=True)).eval()
    weights = {"linear.weight": torch.tensor(regression.weight), "linear.bias": torch.tensor(regression.bias)}
    head.load_state_dict(fusion.state_dict() | weights)
    paths = fusion.eval(), head.linear_logits
    offsets = [_offsets(training.highest(training.view_logits(path)), training) for path in paths]
    fused, linear = (validation.view_logits(path) + offset for path, offset in zip(paths, offsets, strict=True))
    share = _choose_shares(fused, linear, validation)
    for layer, offset, factor in zip(
        (head.classifier.layers[-1], head.linear), offsets, (share, 1 - share), strict=True
    ):
        layer.weight.mul_(factor[:, None])
        layer.bias.add_(offset).mul_(factor)
    return head


def _offsets(logits: Tensor, rows: Rows) -> Tensor:
    """Find by bisection what to add to each output's logits so that its scores sum to its count of positives.

    Half a meme is added to each class, which keeps the offset finite for a label that has only one.
    """
    weights = rows.weights[:, None] * ~rows.truth.isnan()
    rate = ((weights * rows.truth).nansum(dim=0) + 0.5) / (weights.sum(dim=0) + 1)
    offsets, step = torch.zeros_like(rate), _LARGEST_OFFSET
    while (step := step / 2) > _OFFSET_PRECISION:
        offsets += step * (weights * (rate - (logits + offsets).sigmoid())).sum(dim=0).sign()
    return offsets


def _choose_shares(fusion: Tensor, linear: Tensor, validation: Rows) -> Tensor:
    """Minimise each output's validation loss plus a penalty on the fusion's share.

    A small validation set then raises the share only on strong evidence, such as a label that no linear function can
    learn.
    """

    def cost(share: Tensor) -> Tensor:
        logits = validation.highest(torch.lerp(linear, fusion, share))
        losses = functional.softplus(logits) - validation.truth * logits
        return losses.nansum(dim=0) + _SHARE_PENALTY * share

    return _FUSION_SHARES[torch.stack([cost(share) for share in _FUSION_SHARES]).argmin(dim=0)]
