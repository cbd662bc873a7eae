"""Calibrating a tower, one block at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hcedge.host.progress import progress
from hcedge_export.quantize.rotation import rotate
from hcedge_export.quantize.rounding import round_layer
from hcedge_export.quantize.smoothing import HIDDEN_SPAN, smooth_block
from hcedge_export.towers.description import (
    LAYERS,
    PIXEL_CENTRE,
    PIXEL_STEP,
    Block,
    Int8Linear,
    Linear,
    PatchEmbedding,
    Tower,
)
from hcedge_export.towers.forward import Sample, cut_patches, embed, run_block

_EARLY_DEPTH = 1 / 6  # Up to this share of the tower's depth, hidden layers are scaled for the least squared error.
_LATE_DEPTH = 1 / 2  # From this share of the tower's depth on, the class token's hidden layer may get a gain.
_POOLED_SHARE = 1.5  # In rounding, the pooled tokens together count this many times as much as all the others.
_POOLED_HEADROOM = 2  # With one token for each meme, later memes often reach past the largest value seen.


@torch.no_grad()
def quantize_tower(tower: Tower, sample: Sample, largest_codes: Sequence[int], device: torch.device) -> list[Tower]:
    """Return one INT8 tower for each bound on the weights' codes. They share everything but the rounded weights."""
    tower = rotate(tower)
    tower = _round_patches(tower, sample, min(largest_codes))
    stream = embed(tower, sample.bounded_for(tower), device)
    inputs: dict[str, Tensor] = {}

    def record(name: str, layer: Linear, x: Tensor) -> Tensor:
        inputs[name] = x
        return layer(x)

    pooled = None if tower.pooling else _pooled_rows(tower, stream.lengths)
    rounded: list[list[Block]] = []
    for index, block in enumerate(progress(tower.blocks, f"Calibrating the {tower.name} tower", unit="block")):
        stream = run_block(tower, block, stream, record)
        rounded.append(_quantize_block(tower, index, inputs, pooled, largest_codes))
    return [replace(tower, blocks=blocks) for blocks in zip(*rounded, strict=True)]


def _pooled_rows(tower: Tower, lengths: Sequence[int]) -> Tensor:
    """Return the rows of the tokens that become the features: an image's class token, or a caption's last token."""
    ends = torch.tensor(lengths).cumsum(0)
    return ends - 1 if tower.name == "text" else ends - torch.tensor(lengths)


def _round_patches(tower: Tower, sample: Sample, largest_code: int) -> Tower:
    """Round the patch embedding, whose inputs are integers already. It pays only for large patches."""
    embedding = tower.embedding
    if not isinstance(embedding, PatchEmbedding) or len(embedding.projection) < 2 * tower.width:
        return tower
    layer = Linear(embedding.projection, torch.zeros(tower.width))
    (rounded,) = round_layer(layer, cut_patches(embedding, sample.bounded_for(tower)).flatten(0, 1), [largest_code])
    rounded = replace(rounded, step=PIXEL_STEP, zero_point=int(PIXEL_CENTRE))
    return replace(tower, embedding=replace(embedding, rounded=rounded))


def _quantize_block(
    tower: Tower, index: int, inputs: dict[str, Tensor], pooled: Tensor | None, largest_codes: Sequence[int]
) -> list[Block]:
    """Smooth and round one block, with extra care for the pooled tokens, whose errors reach the features directly."""
    last = pooled is not None and index == len(tower.blocks) - 1
    early = index < _EARLY_DEPTH * len(tower.blocks) and not last
    late = tower.name == "image" and index >= _LATE_DEPTH * len(tower.blocks) and not last
    importance = torch.ones(len(inputs["qkv"]))
    if pooled is not None:
        importance[pooled] += _POOLED_SHARE * len(importance) / len(pooled)
    if last:  # The graph runs this block's MLP for the pooled token only.
        inputs = inputs | {"mlp_output": inputs["mlp_output"][pooled]}
    block, inputs = smooth_block(tower.blocks[index], inputs, pooled if late else None, early=early, pooled=last)

    def rounded(name: str) -> list[Int8Linear]:
        layer, x = getattr(block, name), inputs[name]
        if name != "mlp_output":
            return round_layer(layer, x, largest_codes, importance=importance)
        if last:
            return round_layer(
                layer, x, largest_codes, feedback=False, span=(float(x.min()), _POOLED_HEADROOM * float(x.max()))
            )
        return round_layer(layer, x, largest_codes, importance=importance, span=HIDDEN_SPAN if early else None)

    return [block.with_layers(version) for version in zip(*map(rounded, LAYERS), strict=True)]
