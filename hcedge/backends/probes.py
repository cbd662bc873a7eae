"""The check on the device. Some faults depend on the processor and its software, so export cannot rule them out.

Probes are generated inputs and the reference's results for them, as named arrays with one row for each probe.
"""

import io
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from hcedge.arrays import Array
from hcedge.backends import Backend, Batch, PaddedBatch
from hcedge.backends.batching import bucketed_shapes, run_rows, stack_rows
from hcedge.backends.request import Request
from hcedge.bundle.graphs import Graph, Shape, Signature, Tensor
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError

_Values = dict[str, list[Array]]


def read_probes(request: Request) -> dict[str, Array]:
    with np.load(io.BytesIO(request.bundle.probes.read(request.folder)), allow_pickle=False) as arrays:
        return dict(arrays)


def first_probe_error(run: Callable[[Batch], Batch], graph: Graph, arrays: Mapping[str, Array]) -> float:
    """Return a loaded graph's error on its first probe, which is a check that is quick enough for every start."""
    first = {name: [arrays[array][0]] for name, array in graph.probes.items()}
    outputs = run(stack_rows(graph.signature, _inputs(graph.signature, first), [0]))
    return float(np.max([_error(actual[0], first[name][0]) for name, actual in outputs.items()]))


def check_probes(backend: Backend, request: Request, variant: Variant) -> None:
    """Refuse a backend that misses the bundle's probes."""
    check_variant(backend, variant, read_probes(request))


def check_variant(backend: Backend, variant: Variant, arrays: Mapping[str, Array]) -> None:
    errors = probe_errors(backend, arrays, {name: graph.probes for name, graph in variant.graphs.items()})
    misses = [
        f"{name} error {errors[name]:.3g}, at most {graph.probe_limit:.3g} allowed"
        for name, graph in variant.graphs.items()
        if not errors[name] <= graph.probe_limit  # Written this way so that NaN is a miss.
    ]
    if misses:
        raise DeviceError(
            f"{variant.name} gives wrong answers on {backend.hardware}, and is refused: {'; '.join(misses)}. "
            "Try another --precision or --device, or another version of the engine"
        )


def probe_errors(
    backend: Backend, arrays: Mapping[str, Array], names: Mapping[str, Mapping[str, str]]
) -> dict[str, float]:
    """Return each graph's largest error on a row. `names` gives the array of each graph's inputs and outputs.

    A GPU picks its kernels by shape, so it first runs every shape that it can be given, which also warms each one.
    Then the probes run together and one by one. There a graph is fed the actual outputs of the graphs before it, so
    that errors add up as they do in use.
    """
    errors: dict[str, list[float]] = {graph: [] for graph in names}
    if backend.max_batch:
        for graph, bound in names.items():
            probes = {name: list(arrays[array]) for name, array in bound.items()}
            for turn, shapes in enumerate(bucketed_shapes(backend.signatures[graph], backend.max_batch)):
                errors[graph] += _shape_errors(backend, graph, shapes, probes, turn)
    for rows in (slice(None), *(slice(row, row + 1) for row in range(max(map(len, arrays.values()))))):
        values = {name: list(array[rows]) for name, array in arrays.items()}
        for graph, bound in names.items():
            inputs = _inputs(backend.signatures[graph], {name: values[array] for name, array in bound.items()})
            for name, actual in run_rows(backend, graph, inputs).items():
                errors[graph] += map(_error, actual, values[bound[name]])
                values[bound[name]] = actual
    return {graph: float(np.max(found)) for graph, found in errors.items()}


def _shape_errors(
    backend: Backend, graph: str, shapes: Mapping[str, Shape], probes: _Values, turn: int
) -> Iterator[float]:
    """Run one shape, filled with the probes that suit it. If none does, its outputs only have to be finite."""
    signature = backend.signatures[graph]
    inputs, first = _inputs(signature, probes), next(iter(shapes))
    suitable = [
        index
        for index in range(len(inputs[first]))
        if all(_suits(signature, name, inputs[name][index].shape, shape[1:]) for name, shape in shapes.items())
    ]
    chosen = [suitable[(turn + row) % len(suitable)] for row in range(shapes[first][0])] if suitable else [0]
    rows = {name: [_crop(inputs[name][index], shape[1:]) for index in chosen] for name, shape in shapes.items()}
    for name, actual in backend.submit(graph, PaddedBatch(signature, rows, shapes))().items():
        if suitable:
            yield from map(_error, actual, (probes[name][index] for index in chosen))
        elif not np.isfinite(actual[0]).all():
            yield float("nan")


def _suits(signature: Signature, name: str, row: Shape, padded: Shape) -> bool:
    """Whether padding a row to this shape leaves its expected outputs as they are."""
    return all(
        size == room or (size < room and isinstance(axis, str) and not signature.axes[axis].padding_matters)
        for axis, size, room in zip(signature.inputs[name].row_shape, row, padded, strict=True)
    )


def _inputs(signature: Signature, values: _Values) -> _Values:
    return {name: [_unpadded(tensor, row) for row in values[name]] for name, tensor in signature.inputs.items()}


def _unpadded(tensor: Tensor, row: Array) -> Array:
    """Rows of ids differ in length, so they are stored with zeros at their end."""
    is_ids = tensor.dtype == "int32" and len(tensor.row_shape) == 1 and isinstance(tensor.row_shape[0], str)
    return np.trim_zeros(row, "b") if is_ids else row


def _crop(row: Array, shape: Shape) -> Array:
    return row[tuple(map(slice, shape))]


def _error(actual: Array, expected: Array) -> float:
    """For integers, return the share that differ. For floats, return the distance.

    The distance is relative to the expected row's length where that is above 1.
    """
    actual = _crop(actual, expected.shape)
    if np.issubdtype(expected.dtype, np.integer):
        return float(np.mean(actual != expected))
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1))
