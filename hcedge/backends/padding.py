"""Padding rows into one batch, with a single copy of each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hcedge.arrays import Array
from hcedge.bundle.graphs import Shape, Signature

Batch = Mapping[str, Array]
Rows = Mapping[str, Sequence[Any] | Array]
"""For each of a graph's inputs, its rows. They may differ in size along the graph's variable axes."""


@dataclass(frozen=True)
class PaddedBatch:
    """Rows and the shapes that they are padded to. Nothing is copied until the backend says where the batch goes."""

    signature: Signature
    rows: Rows
    shapes: Mapping[str, Shape]

    def write(self, buffers: Batch) -> None:
        """Fill arrays of `shapes`, whatever they held before. Each row is padded at its end with zeros."""
        for name, rows in self.rows.items():
            buffer = buffers[name]
            if buffer.ndim == 1 or (isinstance(rows, np.ndarray) and rows.shape[1:] == buffer.shape[1:]):
                buffer[: len(rows)] = rows
            else:
                for place, row in zip(buffer, map(np.asarray, rows), strict=False):
                    _write_row(place, row)
            # Filler rows must be valid input too. Any bytes are valid pixels, which saves the largest copy.
            if buffer.dtype != np.uint8:
                buffer[len(rows) :] = buffer[0]

    def arrays(self) -> Batch:
        """Return the batch in new arrays."""
        batch = {name: np.zeros(shape, self.signature.inputs[name].dtype) for name, shape in self.shapes.items()}
        self.write(batch)
        return batch


def _write_row(place: Array, row: Array) -> None:
    if row.shape == place.shape:
        place[...] = row
    else:
        place.fill(0)
        place[tuple(map(slice, row.shape))] = row
