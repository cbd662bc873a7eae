"""Spreading outlier channels over the whole residual stream. The tower's features do not change."""

from dataclasses import replace

import torch
from torch import Tensor

from hcedge_export.towers.description import Block, Linear, Norm, PatchEmbedding, TokenEmbedding, Tower


def rotate(tower: Tower) -> Tower:
    """Carry x @ R in place of the stream x.

    R is orthogonal and maps the all-ones vector to itself, so it keeps a token's mean and variance, and a LayerNorm
    with no gain or bias commutes with it. Layers that read the stream become Rᵀ @ W, and those that write it W @ R.
    """
    generator = torch.Generator().manual_seed(0)
    stream = mean_keeping_rotation(tower.width, generator)
    head = mean_keeping_rotation(tower.width // tower.heads, generator)
    values = torch.block_diag(*[head] * tower.heads)
    embedding: PatchEmbedding | TokenEmbedding
    if isinstance(tower.embedding, PatchEmbedding):
        entry = Linear(stream, torch.zeros(tower.width)).reading(tower.embedding.norm.gain, tower.embedding.norm.bias)
        embedding = replace(tower.embedding, norm=Norm.plain(tower.width), rotation=entry)
    else:
        embedding = TokenEmbedding(tower.embedding.table @ stream, tower.embedding.positions @ stream)
    return replace(
        tower,
        embedding=embedding,
        blocks=tuple(_rotate_block(block, stream, values) for block in tower.blocks),
        final_norm=Norm.plain(tower.width),
        unrotation=Linear(stream.T * tower.final_norm.gain, tower.final_norm.bias),
    )


def mean_keeping_rotation(width: int, generator: torch.Generator) -> Tensor:
    """A random orthogonal matrix with R @ 1 = 1: it maps one basis that starts with the ones vector to another."""

    def basis() -> Tensor:
        columns = torch.randn(width, width, generator=generator, dtype=torch.float64)
        columns[:, 0] = 1
        orthogonal: Tensor = torch.linalg.qr(columns).Q
        return orthogonal * orthogonal[0, 0].sign()

    return (basis() @ basis().T).float()


def _rotate_block(block: Block, stream: Tensor, values: Tensor) -> Block:
    """`values` rotates each head's values, which attention only averages."""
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
        Norm.plain(width),
        Linear(weight, bias),
        Linear(values.T @ block.attention_output.weight @ stream, block.attention_output.bias @ stream),
        Norm.plain(width),
        reader(block.mlp_norm, block.mlp_input),
        Linear(block.mlp_output.weight @ stream, block.mlp_output.bias @ stream),
    )
