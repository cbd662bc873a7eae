"""Writing a described tower as an ONNX graph.

The image graph takes `pixels`, uint8 [batch, size, size, 3]. The text graph takes `token_ids`, int32 [batch, length],
and `lengths`, int32 [batch]. If the text tower is not causal, the length is always its whole context. Each graph gives
`features`, FP32 [batch, width].
"""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from hcedge_export.graphs.dialects import Dialect
from hcedge_export.graphs.embeddings import Embedded, embed_patches, embed_tokens
from hcedge_export.graphs.merging import merge_tokens, size_mask
from hcedge_export.towers.description import AttentionPooling, Block, Int8Linear, PatchEmbedding, Tower


def tower_graph(tower: Tower, dialect: Callable[[str], Dialect]) -> ir.Model:
    graph = dialect(tower.name)
    with graph.scope("embedding"):
        if isinstance(tower.embedding, PatchEmbedding):
            embedded = embed_patches(graph, tower.embedding)
        else:
            embedded = embed_tokens(graph, tower.embedding, tower)
    x = _run_blocks(graph, tower, embedded)
    if tower.pooling:
        with graph.scope("pooling"):
            x = _pool(graph, tower, tower.pooling, graph.norm(x, tower.final_norm))
    else:
        x = graph.norm(graph.op("Reshape", x, [-1, tower.width]), tower.final_norm)
    if tower.unrotation:
        x = graph.linear(x, tower.unrotation)
    return graph.finish(x, "features", ["batch", tower.width])


def _run_blocks(graph: Dialect, tower: Tower, embedded: Embedded) -> ir.Value:
    """The residual stream after the last block. Without attention pooling, only the picked token is left of it."""
    x, sizes, tokens = embedded.tokens, None, len(tower.embedding.positions)
    for index, block in enumerate(tower.blocks):
        with graph.scope(str(index)):
            pick = index == len(tower.blocks) - 1 and tower.pooling is None
            x, qkv = _attend(graph, tower, index, x, embedded, pick=pick)
            if kept := tower.kept_tokens.get(index):
                with graph.scope("merging"):
                    (x, sizes), tokens = merge_tokens(graph, x, qkv, sizes, tower.heads, (tokens, kept)), kept
                    embedded = replace(embedded, mask=(mask := size_mask(graph, sizes)), picked_mask=mask)
            x = graph.op("Add", x, _mlp(graph, tower, block, x, 1 if pick else tokens))
    return x


def _attend(
    graph: Dialect, tower: Tower, index: int, x: ir.Value, embedded: Embedded, *, pick: bool
) -> tuple[ir.Value, list[ir.Value]]:
    """The stream after attention, with its queries, keys and values unless a fused operator hides them.

    With `pick`, only the picked token is needed from here on, so only it gets a query and the others are dropped.
    """
    block, packing = tower.blocks[index], embedded.packing
    width, mask, normed = tower.width, embedded.mask, graph.norm(x, block.attention_norm)
    # A fused operator takes no mask but its own causal one, and merging needs the queries and keys.
    fusable = not pick and not packing and index not in tower.kept_tokens and (tower.causal or mask is None)
    qkv: list[ir.Value] = []
    with graph.scope("qkv"):
        mixed = graph.fused_attention(normed, block.qkv, tower.heads, causal=tower.causal) if fusable else None
        if pick:
            x, mask = embedded.pick(x), embedded.picked_mask
            query = graph.linear(embedded.pick(normed), block.qkv.columns(slice(width)))
            qkv = [query, *graph.split_linear(normed, block.qkv.columns(slice(width, None)), width)]
        elif mixed is None:
            qkv = graph.split_linear(normed, block.qkv, width)
    if packing:
        mixed = packing.attend(graph, qkv, index, tower.heads, width, mask, picked=pick)
    mixed = mixed or graph.attention(qkv, tower.heads, width, mask)
    with graph.scope("attention_output"):
        return graph.op("Add", x, graph.linear(mixed, block.attention_output)), qkv


def _mlp(graph: Dialect, tower: Tower, block: Block, x: ir.Value, tokens: int) -> ir.Value:
    normed, gain = graph.norm(x, block.mlp_norm), block.hidden_gain
    token_gains = None if block.class_token_gain == 1 else block.token_gains(tokens)
    if token_gains is not None:  # Both gains go into one constant, so that the hidden layer is multiplied only once.
        gain = token_gains if gain is None else token_gains * gain
    with graph.scope("mlp_input"):
        hidden = graph.hidden(normed, block.mlp_input, tower.activation, gain)
    with graph.scope("mlp_output"):
        if tower.rescales_loud_tokens and isinstance(block.mlp_output, Int8Linear):
            result = _without_clipping(graph, hidden, block.mlp_output)
        else:
            result = graph.linear(hidden, block.mlp_output)
        if token_gains is not None:
            result = graph.op("Mul", result, 1 / token_gains)
    if block.outliers:
        with graph.scope("outliers"):
            hidden, output = graph.hidden(normed, block.outliers[0], tower.activation), block.outliers[1]
            extra = graph.linear(hidden, output) if output.bias.any() else graph.op("MatMul", hidden, output.weight)
            result = graph.op("Add", result, extra)
    return result


def _without_clipping(graph: Dialect, x: ir.Value, layer: Int8Linear) -> ir.Value:
    """Compute layer(x) as s * product(x / s) + bias, where s >= 1 brings each token's largest value within the grid."""
    shrink = graph.op("Div", layer.largest_input, graph.op("Max", graph.op("ReduceMax", x, [2]), layer.largest_input))
    product = graph.linear(graph.op("Mul", x, shrink), layer.without_bias())
    return graph.op("Add", graph.op("Div", product, shrink), layer.code_bias)


def _pool(graph: Dialect, tower: Tower, pooling: AttentionPooling, tokens: ir.Value) -> ir.Value:
    """From tokens [batch, tokens, width] to features [batch, width]."""
    weights = graph.op("Softmax", graph.op("MatMul", tokens, pooling.logits), axis=1)  # [batch, tokens, heads]
    averages = graph.op("MatMul", graph.op("Transpose", weights, perm=[0, 2, 1]), tokens)  # [batch, heads, width]
    values = graph.op("MatMul", graph.op("Transpose", averages, perm=[1, 0, 2]), pooling.values)  # [heads, batch, ·]
    x = graph.op("Reshape", graph.op("Transpose", values, perm=[1, 0, 2]), [0, tower.width])
    x = graph.linear(x, pooling.output)
    hidden = graph.hidden(graph.norm(x, pooling.mlp_norm), pooling.mlp_input, tower.activation)
    return graph.op("Add", x, graph.linear(hidden, pooling.mlp_output))
