"""The graph of a tower.

The image graph takes `pixels`, uint8 [batch, size, size, 3]. The text graph takes `token_ids`, int32 [batch, length],
and `lengths`, int32 [batch]. Each gives `features`, FP32 [batch, width].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from hcedge_export.graphs.dialects import Dialect
from hcedge_export.graphs.merging import merge_tokens, size_mask
from hcedge_export.towers.description import Block, PatchEmbedding, TokenEmbedding, Tower

_MASKED = -1e4  # gives a weight of exactly 0, and is finite in FP16


@dataclass(frozen=True)
class _Embedded:
    tokens: ir.Value  # [batch, tokens, width]
    pool: Callable[[ir.Value], ir.Value]
    """Picks the token that becomes the features: [batch, 1, width]."""
    mask: ir.Value | None = None
    pooled_mask: ir.Value | None = None


def tower_graph(tower: Tower, dialect: Callable[[str], Dialect]) -> ir.Model:
    graph = dialect(tower.name)
    with graph.scope("embedding"):
        if isinstance(tower.embedding, PatchEmbedding):
            embedded = _embed_patches(graph, tower.embedding)
        else:
            embedded = _embed_tokens(graph, tower.embedding)
    x, sizes, tokens = embedded.tokens, None, len(tower.embedding.positions)
    for index, block in enumerate(tower.blocks):
        with graph.scope(str(index)):
            kept = tower.kept_tokens.get(index)
            x, qkv = _attend(graph, tower, block, x, embedded, last=index == len(tower.blocks) - 1, fuse=not kept)
            if kept:
                with graph.scope("merging"):
                    (x, sizes), tokens = merge_tokens(graph, x, qkv, sizes, tower.heads, (tokens, kept)), kept
                    embedded = replace(embedded, mask=(mask := size_mask(graph, sizes)), pooled_mask=mask)
            x = graph.op("Add", x, _mlp(graph, tower, block, x))
    x = graph.norm(graph.op("Reshape", x, [-1, tower.width]), tower.final_norm)
    if tower.unrotation:
        x = graph.linear(x, tower.unrotation)
    return graph.finish(x, "features", ["batch", tower.width])


def _embed_patches(graph: Dialect, embedding: PatchEmbedding) -> _Embedded:
    size = embedding.image_size
    x = graph.project_patches(graph.input("pixels", ir.DataType.UINT8, ["batch", size, size, 3]), embedding)
    x = graph.op("Add", graph.op("Pad", x, [0, 1, 0, 0, 0, 0]), embedding.positions)  # the padding is the class token
    x = graph.norm(x, embedding.norm)
    if embedding.rotation:
        x = graph.linear(x, embedding.rotation)
    return _Embedded(x, lambda tokens: graph.op("Slice", tokens, [0], [1], [1]))


def _embed_tokens(graph: Dialect, embedding: TokenEmbedding) -> _Embedded:
    ids = graph.input("token_ids", ir.DataType.INT32, ["batch", "length"])
    lengths = graph.input("lengths", ir.DataType.INT32, ["batch"])
    length = graph.op("Shape", ids, start=1)
    x = graph.op("Add", graph.lookup(embedding.table, ids), graph.op("Slice", embedding.positions, [0], length, [0]))
    context = len(embedding.positions)
    causal = torch.full((context, context), _MASKED).triu(1)
    mask = graph.op("Slice", causal, [0, 0], graph.op("Concat", length, length, axis=0), [0, 1])
    # Pooling goes by length and not by id, because the padding's id 0 is also "!".
    end = graph.op("Reshape", graph.op("Sub", graph.cast(lengths, np.int64), [1]), [-1, 1, 1])
    return _Embedded(
        x, lambda tokens: graph.op("GatherND", tokens, end, batch_dims=1), mask, graph.op("Gather", mask, end)
    )


def _attend(
    graph: Dialect, tower: Tower, block: Block, x: ir.Value, embedded: _Embedded, *, last: bool, fuse: bool
) -> tuple[ir.Value, list[ir.Value]]:
    """The stream after attention, and unless fused its queries, keys and values.

    Only the pooled token leaves the last block, so the others are dropped here.
    """
    width, mask, normed = tower.width, embedded.mask, graph.norm(x, block.attention_norm)
    mixed, qkv = None, []
    with graph.scope("qkv"):
        if last:
            x, mask = embedded.pool(x), embedded.pooled_mask
            query = graph.linear(embedded.pool(normed), block.qkv.columns(slice(width)))
            keys_and_values = graph.linear(normed, block.qkv.columns(slice(width, None)))
            qkv = [query, *graph.ops("Split", keys_and_values, [width] * 2, outputs=2, axis=2)]
        elif fuse and (tower.causal or mask is None):
            mixed = graph.fused_attention(normed, block.qkv, tower.heads, causal=tower.causal)
        if mixed is None and not last:
            qkv = graph.ops("Split", graph.linear(normed, block.qkv), [width] * 3, outputs=3, axis=2)
    mixed = mixed or graph.attention(qkv, tower.heads, width, mask)
    with graph.scope("attention_output"):
        return graph.op("Add", x, graph.linear(mixed, block.attention_output)), qkv


def _mlp(graph: Dialect, tower: Tower, block: Block, x: ir.Value) -> ir.Value:
    normed = graph.norm(x, block.mlp_norm)
    with graph.scope("mlp_input"):
        hidden = graph.activation(graph.linear(normed, block.mlp_input), quick=tower.quick_gelu)
    with graph.scope("mlp_output"):
        if block.hidden_gain is not None:
            hidden = graph.op("Mul", hidden, block.hidden_gain)
        result = graph.linear(hidden, block.mlp_output)
    if block.outliers:
        with graph.scope("outliers"):
            hidden = graph.activation(graph.linear(normed, block.outliers[0]), quick=tower.quick_gelu)
            result = graph.op("Add", result, graph.op("MatMul", hidden, block.outliers[1].weight))
    return result
