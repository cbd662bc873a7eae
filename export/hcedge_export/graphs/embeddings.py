"""The first part of a tower's graph, from its inputs to the tokens that enter the first block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from hcedge_export.graphs.dialects import Dialect
from hcedge_export.towers.description import PatchEmbedding, TokenEmbedding, Tower
from hcedge_export.towers.forward import start_token_states

_MASKED = -1e4  # gives an attention weight of exactly 0, and is finite in FP16


@dataclass(frozen=True)
class Packing:
    """How captions that lie end to end are spread into padded rows for attention, and gathered again."""

    start_states: Mapping[int, tuple[torch.Tensor, torch.Tensor]]
    """The start token's key and value in each block. The token itself is left out of the sequence."""
    queries: ir.Value  # [batch, length], as places in the sequence
    keys: ir.Value  # [batch, length], as places in the sequence after one start token
    coordinates: ir.Value  # [1, tokens, 2], as each token's caption and column

    def attend(
        self,
        graph: Dialect,
        qkv: list[ir.Value],
        block: int,
        heads: int,
        width: int,
        mask: ir.Value | None,
        *,
        picked: bool,
    ) -> ir.Value:
        """Attend within each caption's own row, so that its sums do not depend on where it lies in the sequence."""

        def spread(x: ir.Value, places: ir.Value) -> ir.Value:
            return graph.op("Gather", graph.op("Squeeze", x, [0]), places)

        query = graph.op("Reshape", qkv[0], [-1, 1, width]) if picked else spread(qkv[0], self.queries)
        states = zip(self.start_states[block], qkv[1:], strict=True)
        rest = [spread(graph.op("Concat", start, x, axis=1), self.keys) for start, x in states]
        mixed = graph.attention([query, *rest], heads, width, mask)
        return graph.op("Reshape", mixed, [1, -1, width]) if picked else graph.op("GatherND", mixed, self.coordinates)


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
    packing: Packing | None = None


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
    return Embedded(x, last, *_causal_masks(graph, context, ids, end))


def _pack(graph: Dialect, embedding: TokenEmbedding, tower: Tower, ids: ir.Value, lengths: ir.Value) -> Embedded:
    """Lay the batch's captions end to end as one sequence, without their padding and their start tokens.

    The large matrix products then do no work on padding. The start token's keys and values are constants, computed
    at export.
    """

    def pick(tokens: ir.Value) -> ir.Value:
        return graph.op("Gather", tokens, graph.op("Squeeze", ends, [1]), axis=1)  # [1, batch, width]

    columns = graph.op("Slice", list(range(len(embedding.positions))), [0], graph.op("Shape", ids, start=1))
    within = graph.op("Less", columns, graph.op("Unsqueeze", lengths, [1]))
    taken = graph.op("And", within, graph.op("Greater", columns, [0]))
    places = graph.op("NonZero", taken)  # [2, tokens]
    position = graph.op("Slice", places, [1], [2], [0])  # [1, tokens]
    coordinates = graph.op("Unsqueeze", graph.op("Transpose", places), [0])  # [1, tokens, 2]
    x = graph.lookup(embedding.table, graph.op("GatherND", ids, coordinates))
    x = graph.op("Add", x, graph.op("Gather", embedding.positions, position))

    counts = graph.op("Unsqueeze", graph.op("Sub", lengths, [1]), [1])  # [batch, 1]
    totals = graph.op("CumSum", counts, np.int64(0))
    ends = graph.op("Sub", totals, [1])
    # For each caption and column, the token's place after one start token. Padding points at the start token too.
    keys = graph.op("Where", taken, graph.op("Add", graph.op("Sub", totals, counts), columns), [0])
    queries = graph.op("Max", graph.op("Sub", keys, [1]), [0])
    mask, picked_mask = _causal_masks(graph, len(embedding.positions), ids, graph.op("Unsqueeze", counts, [2]))
    packing = Packing(dict(enumerate(start_token_states(tower))), queries, keys, coordinates)
    return Embedded(x, pick, mask, picked_mask, packing)


def _causal_masks(graph: Dialect, context: int, ids: ir.Value, end: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The mask for all queries, and its row for each caption's last token, whose position `end` is [batch, 1, 1]."""
    length = graph.op("Shape", ids, start=1)
    later = torch.full((context, context), _MASKED).triu(1)
    mask = graph.op("Slice", later, [0, 0], graph.op("Concat", length, length, axis=0), [0, 1])
    return mask, graph.op("Gather", mask, end)
