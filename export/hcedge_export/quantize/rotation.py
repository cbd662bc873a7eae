"""Rotating the residual stream, so that a few outlier channels are spread over all of them.

This is the rotation of QuaRot (Ashkboos et al., 2024). It rests on the computational invariance that SliceGPT
(Ashkboos et al., 2024) describes: an orthogonal matrix can be folded into the weights on both sides of the stream
without changing the features. Those papers first turn LayerNorm into RMSNorm. Here LayerNorm stays, and the matrix is
chosen to commute with it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from hcedge_export.towers.description import Block, Linear, Norm, PatchEmbedding, TokenEmbedding, Tower


def rotate(tower: Tower) -> Tower:
    """The tower that carries x @ R in place of the stream x, and gives the same features.

    R is orthogonal and maps the all-ones vector to itself, so it keeps a token's mean and variance, and a LayerNorm
    with no gain or bias commutes with it. Layers that read the stream become Rᵀ @ W, and those that write it W @ R.
    """
    generator = torch.Generator().manual_seed(0)
    stream = mean_keeping_rotation(tower.width, generator)
    head = mean_keeping_rotation(tower.width // tower.heads, generator)
    values = torch.block_diag(*[head] * tower.heads)
    unrotation = Linear(stream.T * tower.final_norm.gain, tower.final_norm.bias)
    return replace(
        tower,
        embedding=_rotate_embedding(tower.embedding, stream),
        blocks=tuple(_rotate_block(block, stream, values) for block in tower.blocks),
        final_norm=tower.final_norm.plain(),
        pooling=tower.pooling.after(unrotation) if tower.pooling else None,
        unrotation=None if tower.pooling else unrotation,
    )


def mean_keeping_rotation(width: int, generator: torch.Generator) -> Tensor:
    """A random orthogonal matrix with R @ 1 = 1. It maps one basis that starts with the ones vector to another."""

    def basis() -> Tensor:
        columns = torch.randn(width, width, generator=generator, dtype=torch.float64)
        columns[:, 0] = 1
        orthogonal: Tensor = torch.linalg.qr(columns).Q
        return orthogonal * orthogonal[0, 0].sign()

    return (basis() @ basis().T).float()


def _rotate_embedding(embedding: PatchEmbedding | TokenEmbedding, stream: Tensor) -> PatchEmbedding | TokenEmbedding:
    """R folds into the embedding's weights, unless a LayerNorm's gain comes after them, as in CLIP's image tower."""
    if isinstance(embedding, TokenEmbedding):
        return replace(embedding, table=embedding.table @ stream, positions=embedding.positions @ stream)
    if embedding.norm is None:
        return replace(embedding, projection=embedding.projection @ stream, positions=embedding.positions @ stream)
    rotation = Linear(stream, torch.zeros(len(stream))).reading(embedding.norm.gain, embedding.norm.bias)
    return replace(embedding, norm=embedding.norm.plain(), rotation=rotation)


def _rotate_block(block: Block, stream: Tensor, values: Tensor) -> Block:
    """`values` rotates each head's values. Attention only averages them, so its output layer can undo that."""
    width = len(stream)

    def reader(norm: Norm, layer: Linear) -> Linear:
        layer = layer.reading(norm.gain, norm.bias)
        # A normalised token sums to 0, so centring the weights changes nothing but their range.
        return Linear(stream.T @ (layer.weight - layer.weight.mean(dim=0)), layer.bias)

    qkv = reader(block.attention_norm, block.qkv)
    weight, bias = qkv.weight, qkv.bias
    weight[:, 2 * width :] = weight[:, 2 * width :] @ values
    bias[2 * width :] = bias[2 * width :] @ values
    return Block(
        block.attention_norm.plain(),
        Linear(weight, bias),
        Linear(values.T @ block.attention_output.weight @ stream, block.attention_output.bias @ stream),
        block.mlp_norm.plain(),
        reader(block.mlp_norm, block.mlp_input),
        Linear(block.mlp_output.weight @ stream, block.mlp_output.bias @ stream),
    )
