"""Rounding a linear layer to integers, with the error feedback of GPTQ (Frantar et al., 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hcedge_export.towers.description import Int8Linear, Linear

_DAMPING = 0.01  # This share of the mean variance is added to each input's, so that the covariance can be inverted.
_PANEL = 64  # Rows pass their errors on to the rest of the matrix in groups of this many.
_CENTRED = 0.02  # Inputs whose range is off centre by less than this share of it count as symmetric.


def round_layer(
    layer: Linear,
    inputs: Tensor,
    largest_codes: Sequence[int],
    *,
    feedback: bool = True,
    importance: Tensor | None = None,
    span: tuple[float, float] | None = None,
) -> list[Int8Linear]:
    """Return one INT8 layer for each bound on the weights' codes, from sample inputs of shape [tokens, channels].

    Args:
        feedback: Whether to round with GPTQ's error feedback, which needs many more tokens than channels.
        importance: How much each token's squared error counts. By default, they all count alike.
        span: The range of the input grid. By default, it is that of the samples.
    """
    step, zero_point = _input_grid(*(span or (float(inputs.min()), float(inputs.max()))))
    shares = torch.ones_like(inputs[:, 0]) if importance is None else importance.to(inputs.device)
    shares = shares / shares.sum()
    mean = shares @ inputs
    rounded_mean = step * (shares @ (inputs / step).round_().clamp_(-zero_point, 255 - zero_point))
    centred = (inputs - mean).mul_(shares.sqrt()[:, None])
    weight = layer.weight.to(inputs.device)
    peaks = weight.abs().amax(dim=0)
    scales = [_in_fp16(peaks / largest) for largest in largest_codes]
    # Output channels round independently, so all the bounds go through in one pass.
    codes = torch.cat([weight / scale for scale in scales], dim=1)
    bounds = torch.tensor(largest_codes, device=inputs.device).repeat_interleave(len(peaks)).float()
    if feedback:
        codes = round_with_feedback(codes, centred.T @ centred, bounds)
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
            layer.bias + (mean @ weight - rounded_mean @ (part * scale)).cpu(),  # The mean error becomes 0.
        )
        for part, scale in zip(codes.chunk(len(scales), dim=1), scales, strict=True)
    ]


def round_with_feedback(weight: Tensor, covariance: Tensor, bounds: Tensor) -> Tensor:
    """Return integers within ±bounds that keep x @ weight close for inputs x of this covariance (GPTQ).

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


def _input_grid(low: float, high: float) -> tuple[float, int]:
    """Return the step and the zero point of 256 levels that span this range and include 0."""
    low, high = min(low, 0.0), max(high, 0.0)
    if abs(high + low) <= _CENTRED * (high - low):  # centred inputs then need no shift on a symmetric target
        return float(_in_fp16(torch.tensor(max(high, -low) / 127))), 128
    step = float(_in_fp16(torch.tensor((high - low) / 255)))
    return step, min(round(-low / step), 255)


def _in_fp16(scales: Tensor) -> Tensor:
    """Round to the nearest normal FP16 numbers, so that every target rounds on the very same grid."""
    limits = torch.finfo(torch.float16)
    return scales.clamp(limits.tiny, limits.max).half().float()
