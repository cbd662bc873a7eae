"""Calibrating a tower, one block at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hcedge.host.progress import progress
from hcedge_export.quantize.rotation import rotate
from hcedge_export.quantize.rounding import round_layer
from hcedge_export.quantize.smoothing import smooth_block
from hcedge_export.towers.description import LAYERS, PIXEL_CENTRE, PIXEL_STEP, Block, Linear, PatchEmbedding, Tower
from hcedge_export.towers.forward import Sample, cut_patches, embed, run_block


@torch.no_grad()
def quantize_tower(tower: Tower, sample: Sample, largest_codes: Sequence[int], device: torch.device) -> list[Tower]:
    """One INT8 tower for each bound on the weights' codes. They share everything but the rounded weights."""
    tower = rotate(tower)
    tower = _round_patches(tower, sample, min(largest_codes))
    stream = embed(tower, sample.bounded_for(tower), device)
    inputs: dict[str, Tensor] = {}

    def record(name: str, layer: Linear, x: Tensor) -> Tensor:
        inputs[name] = x
        return layer(x)

    rounded: list[list[Block]] = []
    for block in progress(tower.blocks, f"Calibrating the {tower.name} tower", unit="block"):
        stream = run_block(tower, block, stream, record)
        rounded.append(_quantize_block(block, inputs, largest_codes))
    return [replace(tower, blocks=blocks) for blocks in zip(*rounded, strict=True)]


def _round_patches(tower: Tower, sample: Sample, largest_code: int) -> Tower:
    """Pixels are integers already. Only large patches, such as ViT-B/32's, are work enough to be worth any error."""
    embedding = tower.embedding
    if not isinstance(embedding, PatchEmbedding) or len(embedding.projection) < 2 * tower.width:
        return tower
    layer = Linear(embedding.projection, torch.zeros(tower.width))
    (rounded,) = round_layer(layer, cut_patches(embedding, sample.bounded_for(tower)).flatten(0, 1), [largest_code])
    rounded = replace(rounded, step=PIXEL_STEP, zero_point=int(PIXEL_CENTRE))
    return replace(tower, embedding=replace(embedding, rounded=rounded))


def _quantize_block(block: Block, inputs: dict[str, Tensor], largest_codes: Sequence[int]) -> list[Block]:
    block, inputs = smooth_block(block, inputs)
    layers = [round_layer(getattr(block, name), inputs[name], largest_codes) for name in LAYERS]
    return [block.with_layers(version) for version in zip(*layers, strict=True)]
