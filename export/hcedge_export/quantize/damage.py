"""Which INT8 layers move the score most."""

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
    """The INT8 layers' names, the most damaging first."""
    damage: Counter[str] = Counter()
    for row in progress(range(min(len(sample), _MEMES)), "Measuring each layer's damage"):
        damage.update(logit_shifts(towers, head, sample[row : row + 1], device))
    return [name for name, _ in damage.most_common()]


def logit_shifts(towers: Sequence[Tower], head: Head, meme: Sample, device: torch.device) -> dict[str, float]:
    """How far each layer alone would move the meme's highest logit, to first order.

    Every layer gives float + a * (INT8 - float) with its own a = 0, so one backward pass yields every d logit / d a.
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
