"""Quantizing a large cross head, whose first layer would otherwise take more memory and time than both towers."""

import torch

from hcedge.host.progress import progress
from hcedge.inference.towers import encode
from hcedge_export.model.head import Head
from hcedge_export.model.reference import Model
from hcedge_export.quantize.rounding import round_layer
from hcedge_export.towers.description import Int8Linear, Linear
from hcedge_export.towers.forward import Sample

CROSS_LAYER = "head.cross"
LARGE_HEAD_WEIGHTS = 1 << 24

_COLUMNS_AT_ONCE = 1 << 14


def is_large_cross(head: Head) -> bool:
    return head.shape.is_cross and head.cross_weights()[0].numel() >= LARGE_HEAD_WEIGHTS


@torch.no_grad()
def quantize_cross(model: Model, sample: Sample, largest_code: int) -> Int8Linear:
    """Round the head's [n, m * n] product a few columns at a time, so that its float weights can stay on disk.

    Each weight is rounded to its nearest code, without GPTQ's error feedback. That needs the covariance of the layer's
    inputs, and with only one input for each meme there are too few to estimate it.
    """
    features = encode(model.reference().backend, sample.pixels[:1], sample.windows)
    text = model.head.project(*map(torch.tensor, features))[1]
    weight = model.head.cross_weights()[0].T
    layer = Linear(weight, torch.zeros(weight.shape[1]))
    codes, scales, bias = torch.empty(weight.shape, dtype=torch.int8), layer.bias.clone(), layer.bias.clone()
    for start in progress(range(0, len(bias), _COLUMNS_AT_ONCE), "Rounding the cross head", unit="part"):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        (part,) = round_layer(layer.columns(columns), text, [largest_code], feedback=False)
        codes[:, columns], scales[columns], bias[columns] = part.codes, part.scales, part.code_bias
    return Int8Linear(weight, layer.bias, part.step, part.zero_point, codes, scales, bias)
