"""The forward pass of a described tower in PyTorch. A callback can observe or replace every large linear layer."""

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
from hcedge_export.towers.description import (
    PIXEL_CENTRE,
    PIXEL_STEP,
    Activation,
    AttentionPooling,
    Block,
    Int8Linear,
    Linear,
    PatchEmbedding,
    TokenEmbedding,
    Tower,
    activate,
)

Apply = Callable[[str, Linear, Tensor], Tensor]
"""Gives a layer's output, from its name in `LAYERS`, the layer and its input."""

# Enough to estimate the covariance of the widest layer, and a bound on time and memory for towers with many patches.
_IMAGE_TOKENS = 16_000


@dataclass(frozen=True)
class Sample:
    """Tower inputs, with one frame and one window for each meme."""

    pixels: Pixels
    windows: Sequence[Tokens]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, rows: slice) -> "Sample":
        return Sample(self.pixels[rows], self.windows[rows])

    def bounded_for(self, tower: Tower) -> "Sample":
        """As many of the first memes as calibrating this tower needs."""
        return self if tower.name == "text" else self[: _IMAGE_TOKENS // len(tower.embedding.positions)]

    def graph_inputs(self, tower: Tower) -> list[Mapping[str, NDArray[Any]]]:
        """The tower's graph inputs for one meme at a time, so that a batch's padding stays out of any statistics."""
        memes = self.bounded_for(tower)
        if tower.name == "text":
            return [{name: np.array(rows) for name, rows in text_rows([window]).items()} for window in memes.windows]
        return [{"pixels": frame[None]} for frame in memes.pixels]


@dataclass(frozen=True)
class Stream:
    """The residual stream of several memes, with their tokens laid end to end."""

    x: Tensor  # [tokens of all memes, width]
    lengths: list[int]


def cut_patches(embedding: PatchEmbedding, sample: Sample) -> Tensor:
    """The scaled pixels as [memes, patches, patch rows * patch columns * 3]."""
    patch, grid = embedding.patch_size, embedding.grid
    x = (torch.tensor(sample.pixels[:, : grid * patch, : grid * patch]) - PIXEL_CENTRE) * PIXEL_STEP
    return x.reshape(-1, grid, patch, grid, patch * 3).transpose(2, 3).reshape(len(x), grid**2, -1)


def embed(tower: Tower, sample: Sample, device: torch.device) -> Stream:
    embedding = tower.embedding
    if isinstance(embedding, PatchEmbedding):
        x = cut_patches(embedding, sample) @ embedding.projection
        x = functional.pad(x, (0, 0, int(embedding.class_token), 0)) + embedding.positions
        x = embedding.norm(x) if embedding.norm else x
        x = embedding.rotation(x) if embedding.rotation else x
        return Stream(x.flatten(0, 1).to(device), [len(embedding.positions)] * len(x))
    rows = [embedding.table[window] + embedding.positions[: len(window)] for window in sample.windows]
    return Stream(torch.cat(rows).to(device), [len(row) for row in rows])


def run_block(tower: Tower, block: Block, stream: Stream, apply: Apply) -> Stream:
    def attend(qkv: Tensor) -> Tensor:
        query, key, value = qkv.unflatten(1, (3, 1, tower.heads, -1)).permute(1, 2, 3, 0, 4)  # [1, heads, tokens, ·]
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=tower.causal, scale=1.0)
        return mixed[0].transpose(0, 1).flatten(1)

    qkv = apply("qkv", block.qkv, block.attention_norm(stream.x))
    mixed = torch.cat([attend(meme) for meme in qkv.split(stream.lengths)])
    x = stream.x + apply("attention_output", block.attention_output, mixed)
    normed = block.mlp_norm(x)
    hidden = activate(apply("mlp_input", block.mlp_input, normed), tower.activation)
    if block.hidden_gain is not None:
        hidden = hidden * block.hidden_gain.to(x.device)
    if tower.rescales_loud_tokens and isinstance(output := block.mlp_output, Int8Linear):
        excess = (hidden.detach().amax(dim=1, keepdim=True) / output.largest_input).clamp(min=1)
        product = apply("mlp_output", output, hidden / excess)
        x = x + product * excess - (excess - 1) * output.code_bias.to(x.device)  # The bias is not to be scaled.
    elif block.class_token_gain == 1:
        x = x + apply("mlp_output", block.mlp_output, hidden)
    else:
        gains = torch.cat([block.token_gains(length) for length in stream.lengths]).to(x.device)
        x = x + apply("mlp_output", block.mlp_output, hidden * gains) / gains
    if block.outliers:
        x = x + block.outliers[1](activate(block.outliers[0](normed), tower.activation))
    return replace(stream, x=x)


def run_tower(tower: Tower, sample: Sample, device: torch.device, apply: Apply | None = None) -> Tensor:
    """The features [memes, width]. `apply` gets each layer's full name, as in `Tower.layers`."""
    stream = embed(tower, sample, device)
    for index, block in enumerate(tower.blocks):

        def named(name: str, layer: Linear, x: Tensor, index: int = index) -> Tensor:
            return apply(f"{tower.name}.{index}.{name}", layer, x) if apply else layer(x)

        stream = run_block(tower, block, stream, named)
    memes = stream.x.split(stream.lengths)
    if tower.pooling:
        return _pool(tower.pooling, tower.final_norm(torch.stack(memes)), tower.activation)
    features = tower.final_norm(torch.stack([meme[-1 if tower.name == "text" else 0] for meme in memes]))
    return tower.unrotation(features) if tower.unrotation else features


def start_token_states(tower: Tower) -> list[tuple[Tensor, Tensor]]:
    """The key and the value [1, 1, width] of a causal tower's start token in each block, computed in float.

    That token attends only to itself, so they are the same for every caption.
    """
    states = []

    def record(name: str, layer: Linear, x: Tensor) -> Tensor:
        result = layer.in_float()(x)
        if name.endswith(".qkv"):
            _, key, value = result[None].chunk(3, dim=2)
            states.append((key, value))
        return result

    if not isinstance(tower.embedding, TokenEmbedding) or tower.embedding.start is None:
        raise ValueError("this tower has no start token")
    run_tower(tower, Sample(np.empty(0, np.uint8), [[tower.embedding.start]]), torch.device("cpu"), record)
    return states


def _pool(pooling: AttentionPooling, tokens: Tensor, activation: Activation) -> Tensor:
    weights = (tokens @ pooling.logits.to(tokens.device)).softmax(dim=1)  # [memes, tokens, heads]
    averages = weights.transpose(1, 2) @ tokens  # [memes, heads, width]
    x = pooling.output(torch.einsum("mhw,hwv->mhv", averages, pooling.values.to(tokens.device)).flatten(1))
    return x + pooling.mlp_output(activate(pooling.mlp_input(pooling.mlp_norm(x)), activation))
