"""Named graphs. Each declares its inputs, outputs and shape ranges, so a backend needs to know nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from hcedge.bundle.external_data import weight_locations
from hcedge.bundle.files import File
from hcedge.errors import BundleError


class Tensor(msgspec.Struct, frozen=True):
    """An input or output. Its first axis is the batch, which `row_shape` leaves out. A name is a variable axis."""

    dtype: Literal["uint8", "int32", "float32"]
    row_shape: tuple[int | str, ...] = ()


class Axis(msgspec.Struct, frozen=True):
    """The range of a variable axis. A GPU pads it to the next of `buckets`, the last of which is the largest size."""

    smallest: int
    typical: int
    buckets: tuple[int, ...]


class Signature(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a graph is called."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    cpu_run_size: int
    """The work that suits one run on a CPU, counted as rows times the size of each variable axis."""
    axes: dict[str, Axis] = {}
    save_memory: bool = False
    """Whether to give up some speed for memory when the weights take gigabytes, as the full cross head's do."""

    def output_shapes(self, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Return the outputs' shapes for a batch whose inputs have these shapes."""
        sizes = {
            axis: n
            for name, shape in inputs.items()
            for axis, n in zip(("batch", *self.inputs[name].row_shape), shape, strict=True)
        }
        return {
            name: (sizes["batch"], *(sizes[n] if isinstance(n, str) else n for n in tensor.row_shape))
            for name, tensor in self.outputs.items()
        }


@dataclass(frozen=True)
class GraphFile:
    """A graph that a backend can load."""

    path: Path
    signature: Signature


class Graph(msgspec.Struct, frozen=True):
    """An ONNX file and the file beside it that holds its weights."""

    onnx: File
    weights: File
    signature: Signature
    probes: dict[str, str]
    """For each input and output, the name of its array among the bundle's probes."""
    probe_limit: float
    """The largest error on the probes that a GPU may have."""

    def confined(self, folder: Path) -> GraphFile:
        """Check that loading the graph would read no file but its own weights."""
        path = folder / self.onnx.path
        try:
            named = {path.parent / name.decode() for name in weight_locations(path.read_bytes())}
        except (ValueError, RecursionError) as error:
            raise BundleError(f"{path} is damaged: {error}") from error
        if strays := named - {folder / self.weights.path}:
            raise BundleError(f"{path} would read {strays.pop()}, which is not its weights file")
        return GraphFile(path, self.signature)
