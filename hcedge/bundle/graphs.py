"""Named graphs. Each declares its inputs, outputs and shape ranges, so a backend needs to know nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from hcedge.bundle.external_data import weight_locations
from hcedge.bundle.files import File
from hcedge.bundle.store import StoredFile
from hcedge.errors import BundleError

Shape = tuple[int, ...]


class Tensor(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output. Its first axis is the batch, which `row_shape` leaves out. A name is a variable axis."""

    dtype: Literal["uint8", "int32", "float32"]
    row_shape: tuple[int | str, ...] = ()

    def shape(self, rows: int, sizes: Mapping[str, int]) -> Shape:
        """Return the tensor's shape in a batch of so many rows, whose variable axes have these sizes."""
        return rows, *(sizes[size] if isinstance(size, str) else size for size in self.row_shape)


class Axis(msgspec.Struct, frozen=True, omit_defaults=True):
    """The range of a variable axis. A GPU pads it to the next of `buckets`, the last of which is the largest size."""

    smallest: int
    typical: int
    buckets: tuple[int, ...]
    padding_matters: bool = False
    """Whether padding moves the outputs, so that a probe's expected outputs hold at its own size only."""


class Signature(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a graph is called."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    cpu_run_size: int
    """The work that suits one run on a CPU, counted as rows times the size of each variable axis."""
    axes: dict[str, Axis] = {}
    save_memory: bool = False
    """Whether to give up some speed for memory when the weights take gigabytes, as the full cross head's do."""
    max_batch: int | None = None
    """The most rows in one run on a GPU, for a graph whose rows are too large for the device's own largest batch."""
    lazy: bool = False
    """Whether many users never call the graph, so that a CPU loads it on first use."""
    packs_rows: bool = False
    """Whether the graph drops the padding itself on a CPU, so that a run's work is the sum of its rows' sizes."""
    spreads_runs: bool = False
    """Whether the graph's operators are too small to share between threads, so that a CPU gives each run one thread."""

    def input_shapes(self, rows: int, sizes: Mapping[str, int]) -> dict[str, Shape]:
        """Return the inputs' shapes for a batch of so many rows, whose variable axes have these sizes."""
        return {name: tensor.shape(rows, sizes) for name, tensor in self.inputs.items()}

    def output_shapes(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        """Return the outputs' shapes for a batch whose inputs have these shapes."""
        sizes = {
            axis: size
            for name, shape in inputs.items()
            for axis, size in zip(self.inputs[name].row_shape, shape[1:], strict=True)
            if isinstance(axis, str)
        }
        rows = next(iter(inputs.values()))[0]
        return {name: tensor.shape(rows, sizes) for name, tensor in self.outputs.items()}


@dataclass(frozen=True)
class GraphFile:
    """A graph that a backend can load. Without `copies` it is the caller's own file, and is loaded as it is."""

    source: Path
    signature: Signature
    copies: tuple[StoredFile, ...] = ()
    """The ONNX file and its weights, if they belong to a bundle."""

    @property
    def path(self) -> Path:
        """The file to load. For a bundle's graph it is a checked copy, which is made when it is first asked for."""
        paths = [copy.path() for copy in self.copies]
        return paths[0] if paths else self.source


class Graph(msgspec.Struct, frozen=True, omit_defaults=True):
    """An ONNX file and the file beside it that holds its weights."""

    onnx: File
    weights: File
    signature: Signature
    probes: dict[str, str]
    """For each input and output, the name of its array among the bundle's probes."""
    probe_limit: float
    """The largest error on the probes that a GPU or OpenVINO may have."""
    cuda: File | None = None
    """The same graph over the same weights, written with the fused operators of ONNX Runtime's CUDA provider."""
    openvino: File | None = None
    """The same graph over the same weights, written for OpenVINO."""

    @property
    def files(self) -> list[File]:
        return [file for file in (self.onnx, self.weights, self.cuda, self.openvino) if file]

    def open(self, folder: Path, *, fused: bool = False, openvino: bool = False) -> GraphFile:
        """Check that loading the graph would read no file but its own weights, which are checked as they are loaded.

        With `fused` or `openvino`, give the form for the CUDA provider or for OpenVINO if there is one.
        """
        onnx = (self.cuda if fused else self.openvino if openvino else None) or self.onnx
        path = folder / onnx.path
        try:
            named = {path.parent / name.decode() for name in weight_locations(onnx.read(folder))}
        except (ValueError, RecursionError) as error:
            raise BundleError(f"{path} is damaged: {error}") from error
        if strays := named - {folder / self.weights.path}:
            raise BundleError(f"{path} would read {strays.pop()}, which is not its weights file")
        return GraphFile(
            path, self.signature, tuple(StoredFile(file, folder, self.files) for file in (onnx, self.weights))
        )
