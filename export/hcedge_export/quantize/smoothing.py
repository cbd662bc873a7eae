"""Evening out each linear layer's input channels, so that one static step suits them all. The result is exact.

The channel scales are SmoothQuant's (Xiao et al., 2023), and the shift is Outlier Suppression+'s (Wei et al., 2023).
Keeping outlier neurons in float follows LLM.int8() (Dettmers et al., 2022).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcedge_export.towers.description import Block, Linear, Norm

_OUTLIER_NEURONS = 32
_LARGEST_CLASS_TOKEN_GAIN = 3.0
_FLOOR = 0.25  # No channel is taken to reach less far than this share of the median channel.
_HIDDEN_FLOOR = 1.0  # Hidden neurons fire rarely, so one that was quiet in calibration says little about later memes.
_POOLED_STRENGTH = 0.25  # One token for each meme is too few to trust each channel's own range.

HIDDEN_SPAN = (-0.08, 0.92)
"""The range of the INT8 grid for an early block's hidden layer. A GELU's output is never below -0.17."""
# Hidden neurons fire rarely, so later memes will pass the calibration's peaks. Each peak is grown by a factor, and by a
# share of the upper quartile of all peaks.
_PEAK_GROWTH, _PEAK_MARGIN = 1.15, 0.15
_WEIGHT_NOISE = 0.4 * (255 / 63) ** 2  # Seven-bit weights against eight-bit inputs, of whose noise GPTQ leaves 40%.


@dataclass(frozen=True)
class Smoothing:
    """The layer reads (x - shift) / scale in place of x."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def fit(
        cls, inputs: Tensor, layer: Linear, *, centre: bool, strength: float = 0.5, floor: float = _FLOOR
    ) -> "Smoothing":
        """Choose scale = activation range ** strength / largest weight ** (1 - strength) for each channel.

        At a strength of 0.5, the activations and the weights share the difficulty equally.
        """
        low, high = (bound.cpu() for bound in inputs.aminmax(dim=0))
        shift = (low + high) / 2 if centre else torch.zeros_like(low)
        reach = _floored(torch.maximum(high - shift, shift - low), floor)
        scale = reach**strength / _floored(layer.weight.abs().amax(dim=1)) ** (1 - strength)
        # With inputs of at most 1, neither their step nor the weights' scales fall below FP16's normal range.
        return cls(shift, scale * (reach / scale).max())

    @classmethod
    def fit_hidden(cls, inputs: Tensor, layer: Linear) -> "Smoothing":
        """Fit each hidden neuron into `HIDDEN_SPAN`, with the scale s that gives the output the least squared error.

        Rounding a neuron's input adds noise in proportion to s² |W|², and rounding its weights W adds noise in
        proportion to variance / s². The sum is least at s⁴ ∝ variance / |W|². A neuron whose range needs a larger
        scale gets that instead.
        """
        low, high = (bound.cpu() for bound in inputs.aminmax(dim=0))
        peaks = high.clamp(min=0)
        peaks = _PEAK_GROWTH * peaks + _PEAK_MARGIN * peaks.quantile(0.75)
        needed = torch.maximum(peaks / HIDDEN_SPAN[1], low / HIDDEN_SPAN[0]).clamp(min=1e-6)
        scaled = (needed[:, None] * layer.weight).abs()
        noise = _WEIGHT_NOISE * scaled.amax(dim=0).square().sum()
        best = (noise * inputs.var(dim=0).cpu() / layer.weight.square().sum(dim=1).clamp(min=1e-12)) ** 0.25
        widest = needed * scaled.max() / scaled.amax(dim=1).clamp(min=1e-12)  # Any more would widen the weights' range.
        return cls(torch.zeros_like(low), torch.maximum(needed, torch.minimum(best, widest)))

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.shift.to(x.device)) / self.scale.to(x.device)

    def absorb(self, layer: Linear) -> Linear:
        return layer.reading(self.scale, self.shift)

    def after(self, norm: Norm) -> Norm:
        return Norm(norm.gain / self.scale, self(norm.bias), norm.epsilon)


def smooth_block(
    block: Block,
    inputs: Mapping[str, Tensor],
    class_tokens: Tensor | None = None,
    *,
    early: bool = False,
    pooled: bool = False,
) -> tuple[Block, dict[str, Tensor]]:
    """Return the smoothed block and its layers' new inputs, from each layer's inputs of shape [tokens, channels].

    Args:
        class_tokens: The rows of the class tokens, if their hidden layer may be given a gain.
        early: Whether this is one of the first blocks, where many hidden neurons are all but constant.
        pooled: Whether the inputs of `mlp_output` are the pooled tokens alone, as in a tower's last block.
    """
    gain, hidden = 1.0, inputs["mlp_output"]
    if class_tokens is not None and (gain := _class_token_gain(hidden, class_tokens)) > 1:
        hidden = hidden.index_put((class_tokens,), gain * hidden[class_tokens])
    outliers, ordinary = _split_neurons(hidden, block.mlp_output)
    hidden = hidden[:, ordinary]
    # The gain is divided out of the INT8 product again, so the bias then has to be added with the outliers.
    biases = [block.mlp_output.bias, torch.zeros_like(block.mlp_output.bias)]
    ordinary_bias, outlier_bias = reversed(biases) if gain > 1 else biases
    mlp_output = Linear(block.mlp_output.weight[ordinary], ordinary_bias)

    before_qkv = Smoothing.fit(inputs["qkv"], block.qkv, centre=True)
    after_attention = Smoothing.fit(inputs["attention_output"], block.attention_output, centre=True)
    before_mlp = Smoothing.fit(inputs["mlp_input"], block.mlp_input, centre=True)
    # The GELU's output is one-sided, so the zero point does the centring.
    if early:
        after_gelu = Smoothing.fit_hidden(hidden, mlp_output)
    else:
        strength = _POOLED_STRENGTH if pooled else 0.5
        after_gelu = Smoothing.fit(hidden, mlp_output, centre=False, strength=strength, floor=_HIDDEN_FLOOR)

    mlp_input = before_mlp.absorb(block.mlp_input)
    smoothed = replace(
        block,
        attention_norm=before_qkv.after(block.attention_norm),
        qkv=_smooth_values(before_qkv.absorb(block.qkv), after_attention),
        attention_output=after_attention.absorb(block.attention_output),
        mlp_norm=before_mlp.after(block.mlp_norm),
        mlp_input=mlp_input.columns(ordinary),
        class_token_gain=gain,
        hidden_gain=1 / after_gelu.scale,
        mlp_output=after_gelu.absorb(mlp_output),
        outliers=(
            mlp_input.columns(outliers),
            Linear(block.mlp_output.weight[outliers], outlier_bias),
        ),
    )
    return smoothed, {
        "qkv": before_qkv(inputs["qkv"]),
        "attention_output": after_attention(inputs["attention_output"]),
        "mlp_input": before_mlp(inputs["mlp_input"]),
        "mlp_output": after_gelu(hidden),
    }


def _class_token_gain(hidden: Tensor, class_tokens: Tensor) -> float:
    """Return how many times further the patches' hidden values reach than the class token's, leaving out outliers.

    In the late blocks the features depend on the class token alone, yet it would use a small part of the INT8 grid.
    """
    rank = max(hidden.shape[1] - _OUTLIER_NEURONS, 1)
    everything, class_token = (float(x.amax(dim=0).kthvalue(rank).values) for x in (hidden, hidden[class_tokens]))
    return min(max(everything / max(class_token, 1e-6), 1), _LARGEST_CLASS_TOKEN_GAIN)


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


def _floored(magnitudes: Tensor, share: float = _FLOOR) -> Tensor:
    """Leave room for a channel that was silent on the calibration memes to be active on others."""
    return magnitudes.clamp(min=max(share * float(magnitudes.median()), 1e-6))
