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
_PRIOR_SHARE = 0.5
_PRIOR_HALFWAY_MEMES = 100
_PRIOR_STRENGTH = 20  # in nats of summed validation loss, for a share that is 1 away from the prior


@torch.no_grad()
def add_linear_path(fusion: Head, training: Rows, validation: Rows, seed: int) -> Head:
    """Return a head whose logits are `s * fusion + (1 - s) * regression`, calibrated on the validation memes.

    `training` has one view for each meme. The share s is chosen for each output.
    """
    features = torch.cat([training.image, training.text], dim=1).numpy()
    regression = fit_regression(features, training.truth.numpy(), training.weights.numpy(), training.main, seed)
    head = Head(msgspec.structs.replace(fusion.shape, linear=True)).eval()
    weights = {"linear.weight": torch.tensor(regression.weight), "linear.bias": torch.tensor(regression.bias)}
    head.load_state_dict(fusion.state_dict() | weights)
    paths = validation.view_logits(fusion.eval()), validation.view_logits(head.linear_logits)
    share = _choose_shares(*paths, training, validation)
    last = head.classifier.layers[-1]
    for layer, factor in ((last, share), (head.linear, 1 - share)):
        layer.weight.mul_(factor[:, None])
        layer.bias.mul_(factor)
    logits = validation.served_logits(head)
    for outputs in validation.output_groups:
        platt = Platt.fit(logits[:, outputs], validation.truth[:, outputs])
        platt.fold_into(last, outputs)
        Platt(platt.slope, 0, platt.loss).fold_into(head.linear, outputs)
    return head


def _choose_shares(fusion: Tensor, linear: Tensor, training: Rows, validation: Rows) -> Tensor:
    """Minimise each output's validation loss plus a quadratic penalty for leaving a prior share.

    The prior grows with the training memes of the output's rarer class, from 0 towards an even blend. A small
    validation set moves the share only on strong evidence, such as a label that no linear function can learn.
    """
    rarer = torch.minimum(training.truth.nansum(dim=0), (1 - training.truth).nansum(dim=0))
    prior = _PRIOR_SHARE * rarer / (rarer + _PRIOR_HALFWAY_MEMES)

    def cost(share: Tensor) -> Tensor:
        logits = validation.highest(torch.lerp(linear, fusion, share))
        losses = functional.softplus(logits) - validation.truth * logits
        return losses.nansum(dim=0) + _PRIOR_STRENGTH * (share - prior).square()

    return _FUSION_SHARES[torch.stack([cost(share) for share in _FUSION_SHARES]).argmin(dim=0)]
