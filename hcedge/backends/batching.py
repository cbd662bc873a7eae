"""Splitting any number of rows into the batches that a backend takes. All bucketing happens here."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hcedge.arrays import Array
from hcedge.backends import Backend
from hcedge.backends.padding import Batch, PaddedBatch
from hcedge.backends.padding import Rows as Rows
from hcedge.bundle.graphs import Shape, Signature

_AxisSizes = Mapping[str, Sequence[int]]  # For each variable axis, its size in every row.

_PADDING_SHARE = 1 / 8  # On a CPU, at most this share of a full run goes into padding.


def run_rows(backend: Backend, graph: str, rows: Rows) -> dict[str, list[Array]]:
    """Run a graph on its rows, and return each output's rows in the order of the input.

    Inputs are padded at the end with zeros, and an output with a variable axis still includes that padding. Every batch
    is started before the first is waited for, so a GPU uploads one while it computes another.
    """
    signature = backend.signatures[graph]
    started = [(indices, backend.submit(graph, batch)) for indices, batch in _plan(signature, rows, backend.max_batch)]
    results: dict[str, list[Any]] = {output: [None] * _count(rows) for output in signature.outputs}
    for indices, outputs in started:
        for output, array in outputs().items():
            for index, row in zip(indices, array, strict=False):  # Filler rows come last, and are dropped.
                results[output][index] = row
    return results


def stack_rows(signature: Signature, rows: Rows, indices: Sequence[int]) -> Batch:
    """Pad these rows into one batch, of the smallest shape that holds them."""
    return _pad(signature, rows, indices, _axis_sizes(signature, rows), None).arrays()


def batch_buckets(signature: Signature, max_batch: int) -> list[int]:
    """Return the batch sizes that a GPU runs a graph at: the powers of two, and the largest batch."""
    largest = min(max_batch, signature.max_batch or max_batch)
    return [*(1 << power for power in range((largest - 1).bit_length())), largest]


def bucketed_shapes(signature: Signature, max_batch: int) -> list[dict[str, Shape]]:
    """Return every set of input shapes that a GPU can be given for a graph, starting with the largest."""
    buckets = [batch_buckets(signature, max_batch), *(axis.buckets for axis in signature.axes.values())]
    return [
        signature.input_shapes(count, dict(zip(signature.axes, sizes, strict=True)))
        for count, *sizes in itertools.product(*map(reversed, buckets))
    ]


def _plan(signature: Signature, rows: Rows, max_batch: int | None) -> Iterator[tuple[Sequence[int], PaddedBatch]]:
    """Group rows of similar size, so that little work goes into padding."""
    sizes = _axis_sizes(signature, rows)
    costs = list(map(math.prod, zip(*sizes.values(), strict=True))) or [1] * _count(rows)
    order = sorted(range(len(costs)), key=costs.__getitem__)
    if max_batch:
        largest = batch_buckets(signature, max_batch)[-1]
        groups = [order[start : start + largest] for start in range(0, len(order), largest)]
    else:
        # Runs that go side by side end closest together if the longest start first.
        groups = list(_cpu_groups(signature, order, costs))[::-1]
    for group in groups:
        yield group, _pad(signature, rows, group, sizes, max_batch)


def _cpu_groups(signature: Signature, order: Sequence[int], costs: Sequence[int]) -> Iterator[list[int]]:
    room = signature.cpu_run_size
    group: list[int] = []
    work = 0
    for index in order:
        padding = 0 if signature.packs_rows else len(group) * costs[index] - work
        if group and (work + padding + costs[index] > room or padding > _PADDING_SHARE * room):
            yield group
            group, work = [], 0
        group.append(index)
        work += costs[index]
    if group:
        yield group


def _pad(
    signature: Signature, rows: Rows, indices: Sequence[int], sizes: _AxisSizes, max_batch: int | None
) -> PaddedBatch:
    """With `max_batch`, the batch and each variable axis grow to their next bucket."""
    count, longest = len(indices), {axis: max(map(sizes[axis].__getitem__, indices)) for axis in sizes}
    if max_batch:
        count = min(n for n in batch_buckets(signature, max_batch) if n >= count)
        longest = {axis: min(n for n in signature.axes[axis].buckets if n >= size) for axis, size in longest.items()}
    chosen = {name: _take(rows[name], indices) for name in signature.inputs}
    return PaddedBatch(signature, chosen, signature.input_shapes(count, longest))


def _take(rows: Sequence[Any] | Array, indices: Sequence[int]) -> Sequence[Any] | Array:
    if isinstance(rows, np.ndarray) and list(indices) == list(range(indices[0], indices[-1] + 1)):
        return rows[indices[0] : indices[-1] + 1]
    return [rows[index] for index in indices]


def _count(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def _axis_sizes(signature: Signature, rows: Rows) -> _AxisSizes:
    return {
        axis: [np.asarray(row).shape[position] for row in rows[name]]
        for name, tensor in signature.inputs.items()
        for position, axis in enumerate(tensor.row_shape)
        if isinstance(axis, str)
    }
