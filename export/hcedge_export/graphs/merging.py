"""Merging the patch tokens that matter least into their nearest neighbours, so that later blocks have fewer tokens.

Matching by keys, the weighted mean and proportional attention come from Token Merging (ToMe; Bolya et al., 2023).
ToMe merges the most similar pairs. Here the class token's attention chooses which tokens go, which moves scores less.
"""

import onnx_ir as ir
import torch

from hcedge_export.graphs.dialects import Dialect

_DECISIVE = 1e4  # larger than any importance or nearness that it is added to


def merge_tokens(
    graph: Dialect, x: ir.Value, qkv: list[ir.Value], sizes: ir.Value | None, heads: int, counts: tuple[int, int]
) -> tuple[ir.Value, ir.Value]:
    """Return the merged stream and its tokens' sizes [batch, tokens, 1]. `counts` is the tokens before and after.

    The tokens that the class token attends to least each join the kept token with the nearest key, as a mean weighted
    by how many patches each stands for. Attention then adds log(size) to its logits, so merging equal tokens is exact.
    """
    tokens, kept = counts
    query, key, _ = qkv
    logits = graph.op("Reshape", graph.op("Mul", key, graph.op("Slice", query, [0], [1], [1])), [0, 0, heads, -1])
    logits = graph.op("ReduceSum", logits, [3], keepdims=0)  # [batch, tokens, heads]
    if sizes is None:
        sizes = graph.op("Expand", 1.0, graph.op("Concat", graph.op("Shape", x, end=2), [1], axis=0))
    weights = graph.op("Softmax", graph.op("Add", logits, graph.op("Log", sizes)), axis=1)
    # The class token stays first. OpenVINO 2026.5 would miscompute a constant that is added to the sum.
    patches = graph.op("Slice", graph.op("ReduceSum", weights, [2]), [1], [tokens], [1])
    importance = graph.op("Pad", patches, [0, 1, 0, 0, 0, 0], _DECISIVE)
    order = graph.ops("TopK", importance, [tokens], outputs=2, axis=1)[1]
    sides = graph.ops("Split", order, [kept, tokens - kept], outputs=2, axis=1)

    def split(values: ir.Value) -> list[ir.Value]:
        return [graph.op("GatherND", values, side, batch_dims=1) for side in sides]

    kept_keys, leaving_keys = split(key)
    directions = graph.op("Transpose", graph.op("LpNormalization", kept_keys, axis=2), perm=[0, 2, 1])
    # No token joins the class token.
    nearness = graph.op("Sub", graph.op("MatMul", leaving_keys, directions), torch.eye(1, kept)[0] * _DECISIVE)
    joins = graph.op("Transpose", graph.op("Hardmax", nearness, axis=2), perm=[0, 2, 1])  # [batch, kept, leaving]

    def summed(values: ir.Value) -> ir.Value:
        staying, leaving = split(values)
        return graph.op("Add", staying, graph.op("MatMul", joins, leaving))

    merged_sizes = summed(sizes)
    return graph.op("Div", summed(graph.op("Mul", x, sizes)), merged_sizes), merged_sizes


def size_mask(graph: Dialect, sizes: ir.Value) -> ir.Value:
    """Return what attention adds to its logits, so that a merged token counts as often as it has patches."""
    return graph.op("Reshape", graph.op("Log", sizes), [0, 1, 1, -1])
