"""Splitting any number of rows into the batches that a backend takes. All bucketing and padding happens here."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hcedge.arrays import Array
from hcedge.backends import Backend, Batch
from hcedge.bundle.graphs import Signature

Rows = Mapping[str, Sequence[Any] | Array]
"""For each of a graph's inputs, its rows. They may differ in size along the graph's variable axes."""

_PADDING_SHARE = 1 / 8  # On a CPU, at most this share of a full run goes into padding.


def run_rows(backend: Backend, **work: Rows) -> dict[str, dict[str, list[Array]]]:
    """Run each named graph on its rows, and return each output's rows in the order of the input.

    Inputs are padded at the end with zeros, and an output with a variable axis still includes that padding.
    """
    groups = {name: list(_group(backend.signatures[name], rows, backend.max_batch)) for name, rows in work.items()}
    results: dict[str, dict[str, list[Any]]] = {
        name: {output: [None] * sum(map(len, groups[name])) for output in backend.signatures[name].outputs}
        for name in work
    }
    for turn in range(max(map(len, groups.values()))):
        due = {name: parts[turn] for name, parts in groups.items() if turn < len(parts)}
        batches = {name: stack_rows(backend.signatures[name], work[name], due[name], backend.max_batch) for name in due}
        for name, outputs in backend.run(batches).items():
            for output, array in outputs.items():
                for index, row in zip(due[name], array, strict=False):  # Filler rows come last, and are dropped.
                    results[name][output][index] = row
    return results


def stack_rows(signature: Signature, rows: Rows, indices: Sequence[int], max_batch: int | None = None) -> Batch:
    """Pad these rows into one batch. With `max_batch`, the batch and each variable axis grow to their next bucket."""
    sizes = {axis: max(sizes) for axis, sizes in _axis_sizes(signature, rows, indices).items()}
    if max_batch:
        sizes = {axis: min(n for n in signature.axes[axis].buckets if n >= size) for axis, size in sizes.items()}
        count = min(1 << (len(indices) - 1).bit_length(), max_batch)
        indices = [*indices, *[indices[0]] * (count - len(indices))]  # The filler must be valid input too.
    batch = {}
    for name, tensor in signature.inputs.items():
        shape = (sizes[size] if isinstance(size, str) else size for size in tensor.row_shape)
        batch[name] = np.zeros((len(indices), *shape), tensor.dtype)
        for place, index in enumerate(indices):
            row = np.asarray(rows[name][index])
            corner: tuple[Any, ...] = (place, *map(slice, row.shape))
            batch[name][corner] = row
    return batch


def _group(signature: Signature, rows: Rows, max_batch: int | None) -> Iterator[list[int]]:
    """Group the rows' indices by size, so that little work goes into padding."""
    indices = range(len(next(iter(rows.values()))))
    axes = _axis_sizes(signature, rows, indices).values()
    costs = [math.prod(sizes[index] for sizes in axes) for index in indices]
    group: list[int] = []
    for index in sorted(indices, key=costs.__getitem__):
        if max_batch:
            full = len(group) == max_batch
        else:
            padding, room = sum(costs[index] - costs[earlier] for earlier in group), signature.cpu_run_size
            full = (len(group) + 1) * costs[index] > room or padding > _PADDING_SHARE * room
        if group and full:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def _axis_sizes(signature: Signature, rows: Rows, indices: Sequence[int]) -> dict[str, list[int]]:
    return {
        axis: [np.shape(rows[name][index])[position] for index in indices]
        for name, tensor in signature.inputs.items()
        for position, axis in enumerate(tensor.row_shape)
        if isinstance(axis, str)
    }
