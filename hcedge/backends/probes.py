"""The check on the device. FP16 faults depend on the GPU and the TensorRT version, so export cannot rule them out.

Probes are generated inputs and the reference's results for them, as named arrays with one row for each probe.
"""

from collections.abc import Mapping

import numpy as np

from hcedge.arrays import Array
from hcedge.backends import Backend
from hcedge.backends.batching import run_rows


def probe_errors(
    backend: Backend, arrays: Mapping[str, Array], names: Mapping[str, Mapping[str, str]]
) -> dict[str, float]:
    """Return each graph's largest error on a row, relative to the expected row's length where that is above 1.

    `names` gives each graph's arrays. A graph is fed the actual outputs of the graphs before it, so errors add up as
    they do in use. The probes run together and then one by one, because a GPU picks its kernels by shape.
    """
    errors: dict[str, list[float]] = {graph: [] for graph in names}
    for rows in (slice(None), *(slice(row, row + 1) for row in range(max(map(len, arrays.values()))))):
        values = {name: list(array[rows]) for name, array in arrays.items()}
        for graph, bound in names.items():
            inputs = {
                name: [
                    np.trim_zeros(row, "b") if tensor.dtype == "int32" and row.ndim == 1 else row
                    for row in values[bound[name]]
                ]
                for name, tensor in backend.signatures[graph].inputs.items()
            }
            for name, actual in run_rows(backend, **{graph: inputs})[graph].items():
                errors[graph] += map(_error, actual, values[bound[name]])
                values[bound[name]] = actual
    return {graph: float(np.max(found)) for graph, found in errors.items()}


def _error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1))
