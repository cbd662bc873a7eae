"""The backend that runs `cpu-int8` on OpenVINO's CPU plugin."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock

from hcedge.arrays import Array
from hcedge.backends import Batch
from hcedge.backends.cpu import Run, SharedCpuBackend
from hcedge.backends.probes import first_probe_error, read_probes
from hcedge.backends.request import Request
from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError, needs_extra
from hcedge.host.forks import PerProcess
from hcedge.host.progress import log

# Without this, importing OpenVINO writes an identifier to the home folder and reports the import over the network.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

with needs_extra("openvino", "--device openvino"):
    import openvino

# The bindings fill their tables of NumPy types on first use, and two threads that do so together wait for ever.
_ = openvino.Tensor(np.zeros(1, openvino.Type.f32.to_dtype())).data

ENGINE = f"OpenVINO {openvino.__version__.partition('-')[0]}"

_RUN_GROWTH = 2  # OpenVINO gains from longer runs of the image tower than ONNX Runtime does.
_OPTIONS = {
    # bfloat16 between the integer products saves a few percent, and adds to the error of every score.
    "INFERENCE_PRECISION_HINT": "f32",
    "ENABLE_CPU_PINNING": False,  # Every graph would pin its threads to the same first cores.
    "ENABLE_HYPER_THREADING": True,  # Otherwise it would use fewer threads than it is given.
}
_FIRST_PROCESS = os.getpid()
_CORE = PerProcess(openvino.Core)


def open_openvino(request: Request, variant: Variant, _: int) -> "OpenVinoBackend":
    graphs = {name: graph.open(request.folder, openvino=True) for name, graph in variant.graphs.items()}
    check = partial(_check, variant, read_probes(request))
    return OpenVinoBackend(graphs, request.threads, bulk=request.bulk, check=check)


class OpenVinoBackend(SharedCpuBackend):
    """`check` is given each graph's name and the graph, whenever one is loaded."""

    engine = ENGINE

    def __init__(
        self,
        graphs: Mapping[str, GraphFile],
        threads: int | None = None,
        *,
        bulk: bool = False,
        check: Callable[[str, Run], None] = lambda *_: None,
    ) -> None:
        self._check = check
        super().__init__(graphs, threads, bulk=bulk)
        if image := self.signatures.get("image"):
            self.signatures["image"] = msgspec.structs.replace(image, cpu_run_size=_RUN_GROWTH * image.cpu_run_size)

    def _load(self, name: str, graph: GraphFile, threads: int, *, twin: bool) -> Run:
        """Compiling takes seconds, so a bundle's compiled graphs are kept beside its weights in the store."""
        streams = self.workers if threads == 1 else 1
        if os.getpid() != _FIRST_PROCESS and self.workers > 1:
            _warn_of_fork()
            threads = streams = 1
        compiled = graph.path.with_suffix(".compiled") if graph.copies else None

        def load() -> Run:
            run = _Compiled(graph, threads, streams, compiled)
            self._check(name, run)
            return run

        # Another process could otherwise map a file that is still being written.
        with FileLock(compiled.with_suffix(".lock")) if compiled else nullcontext():
            if compiled and compiled.exists():
                try:
                    return load()
                except DeviceError as error:
                    log.info("Compiling the %s graph again, because its cached form failed: %s", name, error)
                    shutil.rmtree(compiled, ignore_errors=True)
            return load()


class _Compiled:
    """A graph with so many streams. Each stream takes one run at a time, and they all share the weights."""

    def __init__(self, graph: GraphFile, threads: int, streams: int, cache_folder: Path | None) -> None:
        options = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads * streams, "CACHE_DIR": cache_folder or ""}
        try:
            self._model = _CORE.get().compile_model(graph.path, "CPU", _OPTIONS | options)
        except RuntimeError as error:
            raise DeviceError(f"{ENGINE} cannot load {graph.source.name}: {error}") from error
        self._outputs, self._streams = list(graph.signature.outputs), streams
        self._idle: list[Any] = []

    def __call__(self, batch: Batch) -> Batch:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._model.create_infer_request()
        if self._streams == 1:
            request.infer(dict(batch), share_inputs=True, share_outputs=True)
        else:  # `infer` ties each calling thread to one stream, so that two callers could wait for the same one.
            request.start_async(dict(batch), share_inputs=True)
            request.wait()
        outputs = {name: request.get_tensor(name).data.copy() for name in self._outputs}
        self._idle.append(request)
        return outputs


def _check(variant: Variant, arrays: Mapping[str, Array], name: str, run: Run) -> None:
    graph = variant.graphs[name]
    try:
        error = first_probe_error(run, graph, arrays)
    except RuntimeError as failure:
        raise DeviceError(f"{ENGINE} cannot run the {name} graph: {failure}") from failure
    if not error <= graph.probe_limit:  # Written this way so that NaN is a miss.
        raise DeviceError(
            f"{variant.name} gives wrong answers on {ENGINE}, and is refused: {name} error {error:.3g}, at most "
            f"{graph.probe_limit:.3g} allowed. Use --device cpu, or another version of OpenVINO"
        )


@cache
def _warn_of_fork() -> None:
    log.warning(
        "OpenVINO's threads do not survive a fork, so this process runs each graph on one thread. To use more, create "
        "the first Classifier after the fork, or use --device cpu"
    )
