"""Rounding a linear layer to integers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hcedge_export.towers.description import Int8Linear, Linear

_DAMPING = 0.01
_PANEL = 64


def round_layer(
    layer: Linear, inputs: Tensor, largest_codes: Sequence[int], *, feedback: bool = True
) -> list[Int8Linear]:
    """One INT8 layer for each bound on the weights' codes, from sample inputs [tokens, channels]."""
    step, zero_point = _input_grid(inputs)
    mean = inputs.mean(dim=0)
    centred = inputs - mean
    weight = layer.weight.to(inputs.device)
    peaks = weight.abs().amax(dim=0)
    scales = [_in_fp16(peaks / largest) for largest in largest_codes]
    # Output channels round independently, so all the bounds go through in one pass.
    codes = torch.cat([weight / scale for scale in scales], dim=1)
    bounds = torch.tensor(largest_codes, device=inputs.device).repeat_interleave(len(peaks)).float()
    if feedback:
        codes = round_with_feedback(codes, centred.T @ centred / len(inputs), bounds)
    else:
        codes = codes.round().clamp(-bounds, bounds)
    return [
        Int8Linear(
            layer.weight,
            layer.bias,
            step,
            zero_point,
            part.to("cpu", torch.int8),
            scale.cpu(),
            layer.bias + (mean @ (weight - part * scale)).cpu(),  # the rounding adds no error at the mean input
        )
        for part, scale in zip(codes.chunk(len(scales), dim=1), scales, strict=True)
    ]


def round_with_feedback(weight: Tensor, covariance: Tensor, bounds: Tensor) -> Tensor:
    """Integers within ±bounds that keep x @ weight close for inputs x of this covariance (GPTQ).

    Rows are rounded in order of falling input variance. With U the upper Cholesky factor of the inverse covariance,
    rounding row i by e moves each later row j by -e * U[i, j] / U[i, i], which undoes as much as least squares can.
    """
    order = covariance.diagonal().argsort(descending=True, stable=True)
    covariance = covariance[order][:, order]
    covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean() + 1e-12)
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(covariance)), upper=True)
    feedback = factor / factor.diagonal()[:, None]
    weight = weight[order].contiguous()
    codes = torch.empty_like(weight)
    lower = -bounds
    for start in range(0, len(weight), _PANEL):
        end = min(start + _PANEL, len(weight))
        for row in range(start, end):
            codes[row] = weight[row].round().clamp(lower, bounds)
            weight[row] -= codes[row]  # from here on, the row holds its error
            weight[row + 1 : end].addr_(feedback[row, row + 1 : end], weight[row], alpha=-1)
        weight[end:].addmm_(feedback[start:end, end:].T, weight[start:end], alpha=-1)
    return codes[order.argsort()]


def _input_grid(inputs: Tensor) -> tuple[float, int]:
    """The step and zero point of 256 levels that span the inputs and hold 0."""
    low, high = min(float(inputs.min()), 0.0), max(float(inputs.max()), 0.0)
    if abs(high + low) <= 0.02 * (high - low):  # centred inputs then need no shift on a symmetric target
        return float(_in_fp16(torch.tensor(max(high, -low) / 127))), 128
    step = float(_in_fp16(torch.tensor((high - low) / 255)))
    return step, min(round(-low / step), 255)


def _in_fp16(scales: Tensor) -> Tensor:
    """The nearest normal FP16 numbers, so that every target rounds on the very same grid."""
    limits = torch.finfo(torch.float16)
    return scales.clamp(limits.tiny, limits.max).half().float()
