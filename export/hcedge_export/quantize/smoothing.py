"""Evening out each linear layer's input channels, so that one static step suits them all. The result is exact."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcedge_export.towers.description import Block, Linear, Norm

_OUTLIER_NEURONS = 32


@dataclass(frozen=True)
class Smoothing:
    """The layer reads (x - shift) / scale in place of x."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, inputs: Tensor, layer: Linear, *, centre: bool) -> "Smoothing":
        """scale = sqrt(activation range / largest weight): activations and weights share the difficulty equally."""
        low, high = (bound.cpu() for bound in inputs.aminmax(dim=0))
        shift = (low + high) / 2 if centre else torch.zeros_like(low)
        reach = _floored(torch.maximum(high - shift, shift - low))
        scale = (reach / _floored(layer.weight.abs().amax(dim=1))).sqrt()
        # With inputs of at most 1, neither their step nor the weights' scales fall below FP16's normal range.
        return cls(shift, scale * (reach / scale).max())

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.shift.to(x.device)) / self.scale.to(x.device)

    def absorb(self, layer: Linear) -> Linear:
        return layer.reading(self.scale, self.shift)

    def after(self, norm: Norm) -> Norm:
        return Norm(norm.gain / self.scale, self(norm.bias), norm.epsilon)


def smooth_block(block: Block, inputs: Mapping[str, Tensor]) -> tuple[Block, dict[str, Tensor]]:
    """The smoothed block and its layers' new inputs, from the inputs [tokens, channels] of each layer."""
    outliers, ordinary = _split_neurons(inputs["mlp_output"], block.mlp_output)
    hidden = inputs["mlp_output"][:, ordinary]
    mlp_output = Linear(block.mlp_output.weight[ordinary], block.mlp_output.bias)

    before_qkv = Smoothing.fit(inputs["qkv"], block.qkv, centre=True)
    after_attention = Smoothing.fit(inputs["attention_output"], block.attention_output, centre=True)
    before_mlp = Smoothing.fit(inputs["mlp_input"], block.mlp_input, centre=True)
    after_gelu = Smoothing.fit(hidden, mlp_output, centre=False)  # one-sided: the zero point does the centring

    mlp_input = before_mlp.absorb(block.mlp_input)
    smoothed = replace(
        block,
        attention_norm=before_qkv.after(block.attention_norm),
        qkv=_smooth_values(before_qkv.absorb(block.qkv), after_attention),
        attention_output=after_attention.absorb(block.attention_output),
        mlp_norm=before_mlp.after(block.mlp_norm),
        mlp_input=mlp_input.columns(ordinary),
        hidden_gain=1 / after_gelu.scale,
        mlp_output=after_gelu.absorb(mlp_output),
        outliers=(
            mlp_input.columns(outliers),
            Linear(block.mlp_output.weight[outliers], torch.zeros_like(mlp_output.bias)),
        ),
    )
    return smoothed, {
        "qkv": before_qkv(inputs["qkv"]),
        "attention_output": after_attention(inputs["attention_output"]),
        "mlp_input": before_mlp(inputs["mlp_input"]),
        "mlp_output": after_gelu(hidden),
    }


def _split_neurons(hidden: Tensor, output: Linear) -> tuple[Tensor, Tensor]:
    """A few neurons fire hugely on a few tokens, and would set the step for all. They are kept in float."""
    impact = hidden.amax(dim=0).cpu() * output.weight.abs().amax(dim=1)
    order = impact.argsort(descending=True, stable=True)
    count = min(_OUTLIER_NEURONS, len(order) // 4)
    return order[:count].sort().values, order[count:].sort().values


def _smooth_values(qkv: Linear, smoothing: Smoothing) -> Linear:
    """Attention's weights sum to 1, so smoothing the values smooths its output."""
    weight, bias = qkv.weight.clone(), qkv.bias.clone()
    values = slice(-len(smoothing.scale), None)
    weight[:, values] /= smoothing.scale
    bias[values] = smoothing(bias[values])
    return Linear(weight, bias)


def _floored(magnitudes: Tensor) -> Tensor:
    """A channel that was silent on the calibration memes must still have room to speak on others."""
    return magnitudes.clamp(min=max(float(magnitudes.median()) / 4, 1e-6))
