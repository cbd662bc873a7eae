"""Running a described tower in PyTorch, with a hand on every linear layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hcedge.arrays import Pixels, Tokens
from hcedge.inference.towers import text_rows
from hcedge_export.towers.description import PIXEL_CENTRE, PIXEL_STEP, Block, Linear, PatchEmbedding, Tower

Apply = Callable[[str, Linear, Tensor], Tensor]
"""Gives a layer's output, from its name in `LAYERS`, the layer and its input."""

# Enough to estimate the covariance of the widest layer, and a bound on time and memory for towers with many patches.
_IMAGE_TOKENS = 16_000


@dataclass(frozen=True)
class Sample:
    """Tower inputs, one frame and one window for each meme."""

    pixels: Pixels
    windows: Sequence[Tokens]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, rows: slice) -> "Sample":
        return Sample(self.pixels[rows], self.windows[rows])

    def bounded_for(self, tower: Tower) -> "Sample":
        return self if tower.causal else self[: _IMAGE_TOKENS // len(tower.embedding.positions)]

    def graph_inputs(self, tower: Tower) -> list[Mapping[str, NDArray[Any]]]:
        """One meme at a time, so that padding stays out of any statistics."""
        memes = self.bounded_for(tower)
        if tower.causal:
            return [{name: np.array(rows) for name, rows in text_rows([window]).items()} for window in memes.windows]
        return [{"pixels": frame[None]} for frame in memes.pixels]


@dataclass(frozen=True)
class Stream:
    x: Tensor  # [tokens of all memes, width]: padding never enters
    lengths: list[int]


def cut_patches(embedding: PatchEmbedding, sample: Sample) -> Tensor:
    """[memes, patches, patch rows * patch columns * 3]"""
    patch, grid = embedding.patch_size, embedding.image_size // embedding.patch_size
    x = (torch.tensor(sample.pixels) - PIXEL_CENTRE) * PIXEL_STEP
    return x.reshape(-1, grid, patch, grid, patch * 3).transpose(2, 3).reshape(len(x), grid**2, -1)


def embed(tower: Tower, sample: Sample, device: torch.device) -> Stream:
    embedding = tower.embedding
    if isinstance(embedding, PatchEmbedding):
        x = cut_patches(embedding, sample) @ embedding.projection
        x = embedding.norm(functional.pad(x, (0, 0, 1, 0)) + embedding.positions)
        x = embedding.rotation(x) if embedding.rotation else x
        return Stream(x.flatten(0, 1).to(device), [len(embedding.positions)] * len(x))
    rows = [embedding.table[window] + embedding.positions[: len(window)] for window in sample.windows]
    return Stream(torch.cat(rows).to(device), [len(row) for row in rows])


def run_block(tower: Tower, block: Block, stream: Stream, apply: Apply) -> Stream:
    def attend(qkv: Tensor) -> Tensor:
        query, key, value = qkv.unflatten(1, (3, 1, tower.heads, -1)).permute(1, 2, 3, 0, 4)  # [1, heads, tokens, ·]
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=tower.causal, scale=1.0)
        return mixed[0].transpose(0, 1).flatten(1)

    def activate(x: Tensor) -> Tensor:
        return x * (1.702 * x).sigmoid() if tower.quick_gelu else functional.gelu(x)

    qkv = apply("qkv", block.qkv, block.attention_norm(stream.x))
    mixed = torch.cat([attend(meme) for meme in qkv.split(stream.lengths)])
    x = stream.x + apply("attention_output", block.attention_output, mixed)
    normed = block.mlp_norm(x)
    hidden = activate(apply("mlp_input", block.mlp_input, normed))
    if block.hidden_gain is not None:
        hidden = hidden * block.hidden_gain.to(x.device)
    x = x + apply("mlp_output", block.mlp_output, hidden)
    if block.outliers:
        x = x + block.outliers[1](activate(block.outliers[0](normed)))
    return replace(stream, x=x)


def run_tower(tower: Tower, sample: Sample, device: torch.device, apply: Apply | None = None) -> Tensor:
    """The features. `apply` gets each layer's full name, as in `Tower.layers`."""
    stream = embed(tower, sample, device)
    for index, block in enumerate(tower.blocks):

        def named(name: str, layer: Linear, x: Tensor, index: int = index) -> Tensor:
            return apply(f"{tower.name}.{index}.{name}", layer, x) if apply else layer(x)

        stream = run_block(tower, block, stream, named)
    pooled = torch.stack([meme[-1 if tower.causal else 0] for meme in stream.x.split(stream.lengths)])
    features = tower.final_norm(pooled)
    return tower.unrotation(features) if tower.unrotation else features
