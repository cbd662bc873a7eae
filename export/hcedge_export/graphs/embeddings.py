"""The first part of a tower's graph, from its inputs to the tokens that enter the first block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from hcedge_export.graphs.dialects import Dialect
from hcedge_export.towers.description import PatchEmbedding, TokenEmbedding, Tower
from hcedge_export.towers.forward import start_token_states

_MASKED = -1e4  # gives an attention weight of exactly 0, and is finite in FP16


@dataclass(frozen=True)
class Embedded:
    """The embedded tokens, and how attention and pooling must treat them."""

    tokens: ir.Value  # [batch, tokens, width], or [1, tokens of all captions, width] if they are packed
    pick: Callable[[ir.Value], ir.Value]
    """Picks each image's class token or each caption's last token, from a tensor that is shaped like `tokens`."""
    mask: ir.Value | None = None
    """What attention adds to its logits."""
    picked_mask: ir.Value | None = None
    """The rows of `mask` that belong to the picked tokens."""
    start_states: Mapping[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """If `tokens` leaves out the start token, its key and value by block. They come first among attention's keys."""


def embed_patches(graph: Dialect, embedding: PatchEmbedding) -> Embedded:
    def first(tokens: ir.Value) -> ir.Value:
        return graph.op("Slice", tokens, [0], [1], [1])

    size = embedding.image_size
    x = graph.project_patches(graph.input("pixels", ir.DataType.UINT8, ["batch", size, size, 3]), embedding)
    if embedding.class_token:
        # A row of zeros makes room for it. ONNX Runtime 1.23's CUDA provider would run a Pad on the CPU.
        x = graph.op("Concat", graph.op("Mul", first(x), 0.0), x, axis=1)
    x = graph.op("Add", x, embedding.positions)
    if embedding.norm:
        x = graph.norm(x, embedding.norm)
    if embedding.rotation:
        x = graph.linear(x, embedding.rotation)
    return Embedded(x, first)


def embed_tokens(graph: Dialect, embedding: TokenEmbedding, tower: Tower) -> Embedded:
    def last(tokens: ir.Value) -> ir.Value:
        return graph.op("GatherND", tokens, end, batch_dims=1)

    context = len(embedding.positions)
    ids = graph.input("token_ids", ir.DataType.INT32, ["batch", "length" if tower.causal else context])
    lengths = graph.cast(graph.input("lengths", ir.DataType.INT32, ["batch"]), np.int64)
    if tower.causal and graph.packs_captions:
        return _pack(graph, embedding, tower, ids, lengths)
    # The last token is found by length and not by id, because the padding's id 0 is also CLIP's "!".
    end = graph.op("Reshape", graph.op("Sub", lengths, [1]), [-1, 1, 1])
    x = graph.lookup(embedding.table, ids)
    if not tower.causal:
        return Embedded(graph.op("Add", x, embedding.positions), last)
    length = graph.op("Shape", ids, start=1)
    x = graph.op("Add", x, graph.op("Slice", embedding.positions, [0], length, [0]))
    later = torch.full((context, context), _MASKED).triu(1)
    mask = graph.op("Slice", later, [0, 0], graph.op("Concat", length, length, axis=0), [0, 1])
    return Embedded(x, last, mask, graph.op("Gather", mask, end))


def _pack(graph: Dialect, embedding: TokenEmbedding, tower: Tower, ids: ir.Value, lengths: ir.Value) -> Embedded:
    """Lay the batch's captions end to end as one sequence, without their padding and their start tokens.

    The start token's keys and values are constants, computed at export. The mask lets each token see them and the
    earlier tokens of its own caption. Attention's cost grows with the square of the sequence, so a run should hold a
    few hundred tokens at most.
    """

    def pick(tokens: ir.Value) -> ir.Value:
        return graph.op("Gather", tokens, ends, axis=1)

    columns = graph.op("Slice", list(range(len(embedding.positions))), [0], graph.op("Shape", ids, start=1))
    within = graph.op("Less", columns, graph.op("Unsqueeze", lengths, [1]))
    places = graph.op("NonZero", graph.op("And", within, graph.op("Greater", columns, [0])))  # [2, tokens]
    caption, position = graph.ops("Split", places, [1, 1], outputs=2, axis=0)  # [1, tokens] each
    packed_ids = graph.op("GatherND", ids, graph.op("Unsqueeze", graph.op("Transpose", places), [0]))
    x = graph.op("Add", graph.lookup(embedding.table, packed_ids), graph.op("Gather", embedding.positions, position))

    own = graph.op("Equal", caption, graph.op("Transpose", caption))
    seen = graph.op("And", own, graph.op("LessOrEqual", position, graph.op("Transpose", position)))
    mask = graph.op("Pad", graph.op("Where", seen, 0.0, _MASKED), [0, 1, 0, 0])  # Every token sees the start token.
    mask = graph.op("Unsqueeze", mask, [0, 1])  # [1, 1, queries, keys]
    ends = graph.op("Sub", graph.op("CumSum", graph.op("Sub", lengths, [1]), np.int64(0)), [1])
    return Embedded(x, pick, mask, graph.op("Gather", mask, ends, axis=2), dict(enumerate(start_token_states(tower))))
