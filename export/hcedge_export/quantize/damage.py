"""Ranking the INT8 layers by how far they move the score, so that the worst can be returned to float."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from hcedge.host.progress import progress
from hcedge_export.model.head import Head
from hcedge_export.towers.description import Int8Linear, Linear, Tower
from hcedge_export.towers.forward import Sample, run_tower

_MEMES = 32


def rank_layers(towers: Sequence[Tower], head: Head, sample: Sample, device: torch.device) -> list[str]:
    """Return the INT8 layers' names, with the most damaging first."""
    damage: Counter[str] = Counter()
    for row in progress(range(min(len(sample), _MEMES)), "Measuring each layer's damage"):
        damage.update(logit_shifts(towers, head, sample[row : row + 1], device))
    return [name for name, _ in damage.most_common()]


def logit_shifts(towers: Sequence[Tower], head: Head, meme: Sample, device: torch.device) -> dict[str, float]:
    """Estimate, to first order, how far quantizing each layer alone would move the meme's highest logit.

    Each layer outputs float + a * (INT8 - float), with an `a` of its own that is set to 0. The derivative of the logit
    by that `a` is the layer's shift, so one backward pass measures all the layers.
    """
    blends: dict[str, Tensor] = {}

    def blend(name: str, layer: Linear, x: Tensor) -> Tensor:
        if not isinstance(layer, Int8Linear):
            return layer(x)
        exact = layer.in_float()(x)
        blends[name] = torch.zeros((), device=x.device, requires_grad=True)
        return exact + blends[name] * (layer(x.detach()) - exact.detach())

    with torch.enable_grad():
        logit = head.eval()(*(run_tower(tower, meme, device, blend).cpu() for tower in towers)).max()
        slopes = torch.autograd.grad(logit, list(blends.values()))
    return {name: abs(float(slope)) for name, slope in zip(blends, slopes, strict=True)}
