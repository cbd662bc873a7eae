"""A CLIP tower as plain weights. Rotation, calibration and the graph writer all work on this one description."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from hcedge_export.model.backbone import Backbone

NORM_EPSILON = 1e-5
# The image tower reads (pixel - PIXEL_CENTRE) * PIXEL_STEP, which is exact in FP16 and keeps its weights in range.
PIXEL_CENTRE, PIXEL_STEP = 128.0, 1 / 64

LAYERS = ("qkv", "attention_output", "mlp_input", "mlp_output")


@dataclass(frozen=True)
class Linear:
    """y = x @ weight + bias"""

    weight: Tensor  # [inputs, outputs]
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.T.to(x.device), self.bias.to(x.device))

    def columns(self, which: slice | Tensor) -> "Linear":
        """The layer that gives only these outputs."""
        return Linear(self.weight[:, which], self.bias[which])

    def in_float(self) -> "Linear":
        return Linear(self.weight, self.bias)

    def reading(self, gain: Tensor, offset: Tensor) -> "Linear":
        """The layer that gives for x what this one gives for x * gain + offset."""
        return Linear(gain[:, None] * self.weight, self.bias + offset @ self.weight)


@dataclass(frozen=True)
class Int8Linear(Linear):
    """A linear layer on integers. `weight` and `bias` remain the float ones.

    With q = clip(round(x / step) + zero_point, 0, 255), y = ((q - zero_point) @ codes) * step * scales + code_bias.
    """

    step: float
    zero_point: int
    codes: Tensor  # int8 [inputs, outputs]
    scales: Tensor  # [outputs]
    code_bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        steps = (x / self.step).round().clamp(-self.zero_point, 255 - self.zero_point)
        return Linear(self.codes * (self.step * self.scales), self.code_bias)(steps)

    def columns(self, which: slice | Tensor) -> "Int8Linear":
        return replace(
            self,
            weight=self.weight[:, which],
            bias=self.bias[which],
            codes=self.codes[:, which],
            scales=self.scales[which],
            code_bias=self.code_bias[which],
        )


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    bias: Tensor

    @classmethod
    def plain(cls, width: int) -> "Norm":
        return cls(torch.ones(width), torch.zeros(width))

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.gain.to(x.device), self.bias.to(x.device), NORM_EPSILON)


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    """Queries, keys and values side by side. The queries are already scaled by 1 / sqrt(head width)."""
    attention_output: Linear
    mlp_norm: Norm
    mlp_input: Linear
    mlp_output: Linear
    hidden_gain: Tensor | None = None
    """A factor for each hidden neuron, between the activation and `mlp_output`."""
    outliers: tuple[Linear, Linear] | None = None
    """A small MLP beside the main one, for the neurons that stay in float."""

    def with_layers(self, layers: Iterable[Linear]) -> "Block":
        """The block with other `LAYERS`, given in that order."""
        qkv, attention, mlp_input, mlp_output = layers
        return replace(self, qkv=qkv, attention_output=attention, mlp_input=mlp_input, mlp_output=mlp_output)


@dataclass(frozen=True)
class PatchEmbedding:
    image_size: int
    patch_size: int
    projection: Tensor  # [patch rows * patch columns * 3, width]
    positions: Tensor  # [1 + patches, width], with the class token in row 0
    norm: Norm
    rotation: Linear | None = None
    rounded: Int8Linear | None = None
    """The projection on integers, for a target that can multiply the pixels' own bytes."""


@dataclass(frozen=True)
class TokenEmbedding:
    table: Tensor  # [vocabulary, width]
    positions: Tensor  # [context, width]


@dataclass(frozen=True)
class Tower:
    name: Literal["image", "text"]
    embedding: PatchEmbedding | TokenEmbedding
    blocks: tuple[Block, ...]
    heads: int
    quick_gelu: bool
    final_norm: Norm
    unrotation: Linear | None = None
    kept_tokens: Mapping[int, int] = field(default_factory=dict)
    """By block, how many tokens are left after its attention. Only the graphs merge tokens."""

    @property
    def width(self) -> int:
        return len(self.final_norm.gain)

    @property
    def causal(self) -> bool:
        return self.name == "text"

    def layers(self) -> Iterator[tuple[str, Linear]]:
        """The blocks' large linear layers, under names such as `image.3.mlp_output`."""
        for index, block in enumerate(self.blocks):
            for layer in LAYERS:
                yield f"{self.name}.{index}.{layer}", getattr(block, layer)

    def with_float(self, names: Collection[str]) -> "Tower":
        """The tower with these INT8 layers returned to float."""
        layers = (layer.in_float() if name in names else layer for name, layer in self.layers())
        return replace(self, blocks=tuple(block.with_layers(islice(layers, len(LAYERS))) for block in self.blocks))


def describe_towers(backbone: Backbone) -> tuple[Tower, Tower]:
    """The image tower and the text tower. They share the backbone's memory where they can."""
    weights = {name: weight.cpu() for name, weight in backbone.clip.state_dict().items()}
    architecture = backbone.spec.architecture
    vision, text = architecture.vision_cfg, architecture.text_cfg
    heads = vision.width // vision.head_width
    return (
        Tower(
            "image",
            _patch_embedding(weights, backbone),
            tuple(_block(weights, f"visual.transformer.resblocks.{i}", heads) for i in range(vision.layers)),
            heads,
            architecture.quick_gelu,
            _norm(weights, "visual.ln_post"),
        ),
        Tower(
            "text",
            TokenEmbedding(weights["token_embedding.weight"], weights["positional_embedding"]),
            tuple(_block(weights, f"transformer.resblocks.{i}", text.heads) for i in range(text.layers)),
            text.heads,
            architecture.quick_gelu,
            _norm(weights, "ln_final"),
        ),
    )


def _patch_embedding(weights: Mapping[str, Tensor], backbone: Backbone) -> PatchEmbedding:
    """The convolution as one matrix product, with the mean and deviation of the pixels folded in."""
    vision = backbone.spec.architecture.vision_cfg
    kernel = weights["visual.conv1.weight"].permute(2, 3, 1, 0).flatten(0, 2).double()
    mean, std = (torch.tensor(v).double().repeat(vision.patch_size**2) for v in (backbone.spec.mean, backbone.spec.std))
    patches = Linear(kernel, torch.zeros(vision.width)).reading(
        1 / (PIXEL_STEP * 255 * std), (PIXEL_CENTRE / 255 - mean) / std
    )
    positions = weights["visual.positional_embedding"].clone()
    positions[0] += weights["visual.class_embedding"]
    positions[1:] += patches.bias.float()
    norm = _norm(weights, "visual.ln_pre")
    return PatchEmbedding(vision.image_size, vision.patch_size, patches.weight.float(), positions, norm)


def _block(weights: Mapping[str, Tensor], prefix: str, heads: int) -> Block:
    def linear(name: str) -> Linear:
        return Linear(weights[f"{prefix}.{name}weight"].T, weights[f"{prefix}.{name}bias"])

    qkv = linear("attn.in_proj_")
    width = len(qkv.weight)
    scale = torch.ones(3 * width)
    scale[:width] = (width // heads) ** -0.5
    return Block(
        _norm(weights, f"{prefix}.ln_1"),
        Linear(qkv.weight * scale, qkv.bias * scale),
        linear("attn.out_proj."),
        _norm(weights, f"{prefix}.ln_2"),
        linear("mlp.c_fc."),
        linear("mlp.c_proj."),
    )


def _norm(weights: Mapping[str, Tensor], prefix: str) -> Norm:
    return Norm(weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])
