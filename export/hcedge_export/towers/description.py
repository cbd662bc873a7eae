"""A tower as plain weights. Rotation, calibration and the graph writer all work on this one description.

What differs between CLIP and SigLIP is data here: the embedding, the activation, the LayerNorm epsilon, whether
attention is causal, and the pooling. Only `describe_towers` knows which family it is reading.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, cast, get_args

import torch
from msgspec import UNSET
from torch import Tensor, nn
from torch.nn import functional

from hcedge_export.errors import ModelError
from hcedge_export.model.backbone import Backbone, BackboneSpec

# The image tower reads (pixel - PIXEL_CENTRE) * PIXEL_STEP, which is exact in FP16 and keeps its weights in range.
PIXEL_CENTRE, PIXEL_STEP = 128.0, 1 / 64
QUICK_GELU_SLOPE = 1.702

LAYERS = ("qkv", "attention_output", "mlp_input", "mlp_output")

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "quick_gelu":
        return x * (QUICK_GELU_SLOPE * x).sigmoid()
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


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

    @property
    def largest_input(self) -> float:
        """The top of the input grid. Anything larger is clipped to it."""
        return max(255 - self.zero_point, 1) * self.step

    def without_bias(self) -> "Int8Linear":
        return replace(self, bias=torch.zeros_like(self.bias), code_bias=torch.zeros_like(self.code_bias))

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
    """A LayerNorm."""

    gain: Tensor
    bias: Tensor
    epsilon: float

    def plain(self) -> "Norm":
        """This LayerNorm with a gain of 1 and no bias."""
        return Norm(torch.ones_like(self.gain), torch.zeros_like(self.bias), self.epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.gain.to(x.device), self.bias.to(x.device), self.epsilon)


@dataclass(frozen=True)
class Block:
    """A pre-norm transformer block."""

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
    class_token_gain: float = 1
    """The class token's hidden layer is multiplied by this before `mlp_output`, and its result is divided again.

    Its values are smaller than the patches', so this lets them use more of the INT8 grid. `mlp_output` then has no bias
    of its own, and the second layer of `outliers` holds it.
    """

    def token_gains(self, tokens: int) -> Tensor:
        """`class_token_gain` for the first of an image's tokens, and 1 for the others: [tokens, 1]."""
        return torch.tensor([self.class_token_gain] + [1.0] * (tokens - 1))[:, None]

    def with_layers(self, layers: Iterable[Linear]) -> "Block":
        """The block with other `LAYERS`, given in that order."""
        qkv, attention, mlp_input, mlp_output = layers
        return replace(self, qkv=qkv, attention_output=attention, mlp_input=mlp_input, mlp_output=mlp_output)


@dataclass(frozen=True)
class PatchEmbedding:
    image_size: int
    patch_size: int
    projection: Tensor  # [patch rows * patch columns * 3, width]
    positions: Tensor  # [tokens, width]
    class_token: bool
    """Whether row 0 of `positions` is a class token, which comes before the patches."""
    norm: Norm | None
    rotation: Linear | None = None
    """In a rotated tower, the rotation that follows `norm`. Without a norm, it is folded into the weights above."""
    rounded: Int8Linear | None = None
    """The projection on integers, for a target that can multiply the pixels' own bytes."""

    @property
    def grid(self) -> int:
        """How many patches fit along each side. Any pixels left over at the right and the bottom are not read."""
        return self.image_size // self.patch_size


@dataclass(frozen=True)
class TokenEmbedding:
    table: Tensor  # [vocabulary, width]
    positions: Tensor  # [context, width]
    start: int | None
    """The id that every window begins with, if there is one."""


@dataclass(frozen=True)
class AttentionPooling:
    """SigLIP's pooling, in which one learned query attends to every token and an MLP follows.

    The query is a constant, so it is folded into the key layer, which then gives each head's logit directly. Each head
    averages the tokens first and applies its value layer to that one average. No large layer runs on every token.
    """

    logits: Tensor  # [width, heads]
    values: Tensor  # [heads, width, head width]
    output: Linear
    mlp_norm: Norm
    mlp_input: Linear
    mlp_output: Linear

    def after(self, layer: Linear) -> "AttentionPooling":
        """The pooling that gives for x what this one gives for layer(x).

        The layer's bias adds the same to every token's logit, which the softmax ignores.
        """
        output = Linear(self.output.weight, self.output((layer.bias @ self.values).flatten()))
        return replace(self, logits=layer.weight @ self.logits, values=layer.weight @ self.values, output=output)


@dataclass(frozen=True)
class Tower:
    name: Literal["image", "text"]
    embedding: PatchEmbedding | TokenEmbedding
    blocks: tuple[Block, ...]
    heads: int
    activation: Activation
    final_norm: Norm
    causal: bool = False
    """Whether a token attends only to itself and earlier ones. Only then does padding leave the features alone."""
    pooling: AttentionPooling | None = None
    """Without one, the features come from a single token: an image's class token, or a window's last."""
    unrotation: Linear | None = None
    """In a rotated tower without `pooling`, the layer that takes the features back to their original basis."""
    kept_tokens: Mapping[int, int] = field(default_factory=dict)
    """By block, how many tokens are left after its attention. Only the graphs merge tokens."""
    rescales_loud_tokens: bool = False
    """Whether an INT8 `mlp_output` scales down each token that would pass its grid, and scales the result up again.

    SigLIP's image tower reads the lettering in a picture. Some of its neurons fire only for one script, so calibration
    on other scripts gives them too small a range, and clipping them would spoil the features.
    """

    @property
    def width(self) -> int:
        return len(self.final_norm.gain)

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
    clip, spec = backbone.clip, backbone.spec
    if spec.architecture.siglip is UNSET:
        return _clip_image_tower(clip.visual, spec), _text_tower(clip, backbone)
    return _siglip_image_tower(clip.visual.trunk, spec), _text_tower(clip.text, backbone)


def _clip_image_tower(visual: Any, spec: BackboneSpec) -> Tower:
    shape, blocks = spec.architecture.vision_cfg, visual.transformer.resblocks
    heads, patches = shape.width // shape.head_width, _patch_layer(visual.conv1, spec)
    positions = visual.positional_embedding.cpu().clone()
    positions[0] += visual.class_embedding.cpu()
    positions[1:] += patches.bias
    embedding = PatchEmbedding(
        shape.image_size, shape.patch_size, patches.weight, positions, class_token=True, norm=_norm(visual.ln_pre)
    )
    described = tuple(_open_clip_block(block, heads) for block in blocks)
    return Tower("image", embedding, described, heads, _activation(blocks[0].mlp.gelu), _norm(visual.ln_post))


def _siglip_image_tower(trunk: Any, spec: BackboneSpec) -> Tower:
    shape, pool = spec.architecture.vision_cfg, trunk.attn_pool
    heads, patches = shape.width // shape.head_width, _patch_layer(trunk.patch_embed.proj, spec)
    positions = trunk.pos_embed[0].cpu() + patches.bias
    embedding = PatchEmbedding(
        shape.image_size, shape.patch_size, patches.weight, positions, class_token=False, norm=None
    )
    blocks = tuple(
        Block(
            _norm(block.norm1),
            _scale_queries(_linear(block.attn.qkv), heads),
            _linear(block.attn.proj),
            _norm(block.norm2),
            _linear(block.mlp.fc1),
            _linear(block.mlp.fc2),
        )
        for block in trunk.blocks
    )
    query = _linear(pool.q)(pool.latent.cpu()).view(heads, -1) * shape.head_width**-0.5
    keys, values = _linear(pool.kv).weight.unflatten(1, (2, heads, -1)).unbind(1)  # [width, heads, head width]
    output, value_bias = _linear(pool.proj), pool.kv.bias[shape.width :].cpu()
    pooling = AttentionPooling(
        (keys * query).sum(dim=2),
        values.transpose(0, 1),
        Linear(output.weight, output(value_bias)),
        _norm(pool.norm),
        _linear(pool.mlp.fc1),
        _linear(pool.mlp.fc2),
    )
    activation, norm = _activation(pool.mlp.act), _norm(trunk.norm)
    return Tower("image", embedding, blocks, heads, activation, norm, pooling=pooling, rescales_loud_tokens=True)


def _text_tower(text: Any, backbone: Backbone) -> Tower:
    heads, blocks = backbone.spec.architecture.text_cfg.heads, text.transformer.resblocks
    return Tower(
        "text",
        TokenEmbedding(text.token_embedding.weight.cpu(), text.positional_embedding.cpu(), backbone.tokenization.start),
        tuple(_open_clip_block(block, heads) for block in blocks),
        heads,
        _activation(blocks[0].mlp.gelu),
        _norm(text.ln_final),
        causal=text.attn_mask is not None,
    )


def _patch_layer(convolution: Any, spec: BackboneSpec) -> Linear:
    """The convolution as one matrix product, with the mean and deviation of the pixels folded in."""
    kernel = convolution.weight.cpu().permute(2, 3, 1, 0).flatten(0, 2).double()
    bias = torch.zeros(kernel.shape[1]) if convolution.bias is None else convolution.bias.cpu()
    mean, std = (torch.tensor(channels).double().repeat(len(kernel) // 3) for channels in (spec.mean, spec.std))
    layer = Linear(kernel, bias).reading(1 / (PIXEL_STEP * 255 * std), (PIXEL_CENTRE / 255 - mean) / std)
    return Linear(layer.weight.float(), layer.bias.float())


def _open_clip_block(block: Any, heads: int) -> Block:
    return Block(
        _norm(block.ln_1),
        _scale_queries(Linear(block.attn.in_proj_weight.cpu().T, block.attn.in_proj_bias.cpu()), heads),
        _linear(block.attn.out_proj),
        _norm(block.ln_2),
        _linear(block.mlp.c_fc),
        _linear(block.mlp.c_proj),
    )


def _scale_queries(qkv: Linear, heads: int) -> Linear:
    width = len(qkv.weight)
    scale = torch.ones(3 * width)
    scale[:width] = (width // heads) ** -0.5
    return Linear(qkv.weight * scale, qkv.bias * scale)


def _activation(module: nn.Module) -> Activation:
    """Each library has its own classes for these, so the module is recognised by what it computes."""
    x = torch.linspace(-4, 4, 33)
    for name in get_args(Activation):
        if torch.allclose(module(x), activate(x, name), rtol=0, atol=1e-6):
            return cast(Activation, name)
    raise ModelError(f"hcedge cannot export the activation {module}")


def _linear(module: nn.Linear) -> Linear:
    return Linear(module.weight.cpu().T, module.bias.cpu())


def _norm(module: nn.LayerNorm) -> Norm:
    return Norm(module.weight.cpu(), module.bias.cpu(), module.eps)
