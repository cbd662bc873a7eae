"""Blending a fitted fusion head with logistic regression, which ranks better when a label has few memes."""

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from hcedge_export.model.head import Head
from hcedge_export.training.linear import fit_regression
from hcedge_export.training.platt import Platt
from hcedge_export.training.rows import Rows

# The fusion always keeps a small share, so that `explain` has interactions to read.
_FUSION_SHARES = torch.tensor([0.05, 0.25, 0.5, 0.75, 1])
_PRIOR_SHARE, _PRIOR_HALFWAY_MEMES = 0.5, 300
_PRIOR_STRENGTH = 6  # in nats of summed validation loss, for a share that is 1 away from the prior
_LARGEST_OFFSET, _OFFSET_PRECISION = 32.0, 1e-4
_MIN_VARIANCE = 1e-6


@torch.no_grad()
def add_linear_path(fusion: Head, training: Rows, validation: Rows, seed: int) -> Head:
    """Return a head whose logits are `regression + s * (fusion - rival)`, with a share s for each output.

    The fusion comes calibrated on the validation memes, and the rival is the regression calibrated likewise. Those
    memes are few and often drawn differently from the training ones, and their bias cancels in the difference.
    """
    rows = training.first_views()
    features, captionless = (torch.cat([r.image, r.text], dim=1).numpy() for r in (rows, rows.without_captions()))
    regression = fit_regression(features, rows.truth.numpy(), rows.weights.numpy(), rows.main, seed, captionless)
    head = Head(msgspec.structs.replace(fusion.shape, linear=True)).eval()
    weights = {"linear.weight": torch.tensor(regression.weight), "linear.bias": torch.tensor(regression.bias)}
    head.load_state_dict(fusion.state_dict() | weights)
    head.linear.bias.add_(_offsets(training.highest(training.view_logits(head.linear_logits)), training))
    linear = validation.view_logits(head.linear_logits)
    slope, intercept = torch.zeros(2, head.shape.outputs)
    for outputs in validation.output_groups:
        platt = Platt.fit(validation.highest(linear)[:, outputs], validation.truth[:, outputs])
        slope[outputs], intercept[outputs] = platt.slope, platt.intercept
    share = _choose_shares(validation.view_logits(fusion.eval()), slope * linear + intercept, training, validation)
    for layer, factor in ((head.classifier.layers[-1], share), (head.linear, 1 - share * slope)):
        layer.weight.mul_(factor[:, None])
        layer.bias.mul_(factor)
    head.linear.bias.sub_(share * intercept)
    if training.no_caption is not None:
        _centre_empty_caption(head, training, training.no_caption)
    return head


def _centre_empty_caption(head: Head, training: Rows, empty: Tensor) -> None:
    """Give the scores with the empty caption the right mean too, which a strong penalty keeps the fit from learning.

    The linear path changes along (Σ + λI)⁻¹(empty - mean), the direction that tells the empty caption from the others
    with the least effect on those. The 1 in the divisor damps the change if the empty caption is much like them.
    """
    mean, spread = training.text.mean(dim=0), training.text.T.cov()
    ridge = torch.eye(len(mean)) * spread.diagonal().mean().clamp(min=_MIN_VARIANCE)
    direction = torch.linalg.solve(spread + ridge, empty - mean)
    direction /= direction @ (empty - mean) + 1
    without, given = (_offsets(rows.served_logits(head), rows) for rows in (training.without_captions(), training))
    head.linear.weight[:, -len(mean) :] += torch.outer(without - given, direction)
    head.linear.bias.sub_((without - given) * (direction @ mean))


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


def _choose_shares(fusion: Tensor, linear: Tensor, training: Rows, validation: Rows) -> Tensor:
    """Minimise each output's validation loss plus a penalty for leaving a prior share.

    The prior grows with the training memes of the output's rarer class, from 0 towards an even blend. A small
    validation set moves the share only on strong evidence, such as a label that no linear function can learn.
    """
    rarer = torch.minimum(training.truth.nansum(dim=0), (1 - training.truth).nansum(dim=0))
    prior = _PRIOR_SHARE * rarer / (rarer + _PRIOR_HALFWAY_MEMES)

    def cost(share: Tensor) -> Tensor:
        logits = validation.highest(torch.lerp(linear, fusion, share))
        losses = functional.softplus(logits) - validation.truth * logits
        return losses.nansum(dim=0) + _PRIOR_STRENGTH * (share - prior).abs()

    return _FUSION_SHARES[torch.stack([cost(share) for share in _FUSION_SHARES]).argmin(dim=0)]
