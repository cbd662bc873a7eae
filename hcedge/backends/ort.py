"""ONNX Runtime, on the CPU or through its CUDA provider."""

import copy
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.backends import Backend, Batch, EngineOptions, gpu_workers
from hcedge.bundle.graphs import GraphFile
from hcedge.errors import BundleError, DeviceError, UnavailableError, install_command, needs_extra
from hcedge.host.forks import abandon_on_fork, refuse_forked
from hcedge.host.machine import cpu_name, usable_cores

with needs_extra("cpu", "running a model"):
    import onnxruntime

ENGINE = f"ONNX Runtime {onnxruntime.__version__}"

_CUDA = "CUDAExecutionProvider"


class CpuBackend(Backend):
    max_batch = None
    _sessions: dict[str, Any]
    _single_threaded: "CpuBackend | None"

    def __init__(self, graphs: Mapping[str, GraphFile], threads: int | None = None, *, bulk: bool = False) -> None:
        self.hardware, self.workers = f"{cpu_name()}, {ENGINE}", threads or usable_cores()
        self._threads = 1 if bulk else self.workers
        self._graphs = {name: GraphFile(graph.path.resolve(), graph.signature) for name, graph in graphs.items()}
        self.signatures = {name: graph.signature for name, graph in graphs.items()}
        self._stamps = self._stamp()
        self._open()

    def single_threaded(self) -> "CpuBackend":
        """A twin whose towers run on the caller's thread alone. Cores that never wait for each other do more.

        It holds the towers' weights a second time, so it is opened on first use.
        """
        self._follow_fork()
        with self._lock:
            if self._single_threaded is None and self._threads > 1 and self._stamp() == self._stamps:
                twin = copy.copy(self)
                twin._sessions = self._sessions | {
                    name: self._session(name, 1, arena=False)
                    for name in self._graphs
                    if not self.signatures[name].save_memory
                }
                self._single_threaded = twin
        return self._single_threaded or self

    def close(self) -> None:
        self._sessions, self._single_threaded = {}, None

    def _open(self) -> None:
        self._sessions = {name: self._session(name, self._threads) for name in self._graphs}
        self._single_threaded = None
        self._lock, self._process = threading.Lock(), os.getpid()

    def _follow_fork(self) -> None:
        """A fork copies a session without its threads."""
        if self._process != os.getpid():
            if self._stamp() != self._stamps:
                raise BundleError("the bundle changed on disk since it was loaded: create the Classifier again")
            self._open()

    def _stamp(self) -> list[tuple[int, int]] | None:
        """Tells whether the graphs on disk are still those that were checked and loaded."""
        try:
            return [
                (status.st_ino, status.st_mtime_ns) for status in (graph.path.stat() for graph in self._graphs.values())
            ]
        except OSError:
            return None

    def _session(self, name: str, threads: int, *, arena: bool = True) -> Any:
        return open_session(
            self._graphs[name].path, threads, arena=arena, save_memory=self.signatures[name].save_memory
        )

    def run(self, batches: Mapping[str, Batch]) -> dict[str, Batch]:
        self._follow_fork()
        return {
            name: dict(zip(self.signatures[name].outputs, self._sessions[name].run(None, batch), strict=True))
            for name, batch in batches.items()
        }


class CudaBackend(Backend):
    max_batch = EngineOptions.max_batch

    def __init__(self, graphs: Mapping[str, GraphFile], index: int) -> None:
        self.hardware = f"GPU {index}, {ENGINE} with its CUDA provider"
        self._index, self._process, self.workers = index, os.getpid(), gpu_workers()
        self.signatures = {name: graph.signature for name, graph in graphs.items()}
        self._sessions = {name: _cuda_session(graph.path, index) for name, graph in graphs.items()}

    def run(self, batches: Mapping[str, Batch]) -> dict[str, Batch]:
        return {name: self._run(name, batch) for name, batch in batches.items()}

    def close(self) -> None:
        self._sessions = {}

    def _run(self, graph: str, inputs: Batch) -> Batch:
        refuse_forked(self._process)
        session = self._sessions[graph]
        binding = session.io_binding()  # one for each call, so that threads share nothing
        try:
            for name, array in inputs.items():
                binding.bind_cpu_input(name, np.ascontiguousarray(array))
            for name in self.signatures[graph].outputs:
                binding.bind_output(name, "cuda", self._index)
            session.run_with_iobinding(binding)
            return dict(zip(self.signatures[graph].outputs, binding.copy_outputs_to_cpu(), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise DeviceError(f"the CUDA provider failed: {error}. If memory ran out, lower batch_size") from error


def require_cuda(index: int) -> None:
    """The GPU wheel lists CUDA even where it cannot start, so only a real session tells."""
    if _CUDA not in onnxruntime.get_available_providers():
        raise UnavailableError(
            f"this ONNX Runtime is the CPU build: uninstall onnxruntime, and {install_command('gpu')}"
        )
    from onnxruntime.datasets import get_example

    with redirect_stdout(sys.stderr):  # it prints what it cannot find, and stdout is for results
        onnxruntime.preload_dlls()
    try:
        _cuda_session(Path(get_example("sigmoid.onnx")), index)
    except DeviceError as error:
        raise UnavailableError(str(error)) from error


def open_session(
    graph: Path,
    threads: int | None = None,
    provider: Any = "CPUExecutionProvider",
    *,
    arena: bool = True,
    save_memory: bool = False,
) -> Any:
    """An arena keeps the largest buffers of every run side by side, which adds up over many workers."""
    onnxruntime.disable_telemetry_events()  # for an application that loaded it before hcedge
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 3
    options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
    # The sessions take turns. One that went on spinning after its run would take cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Fused, the NVIDIA graphs' 8-bit weights would overflow the integer kernels of some CPUs.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    if save_memory:
        # For the full cross head, an arena would hold twice its largest tensor, and packing twice its FP32 weights.
        gigabytes = sum(path.stat().st_size for path in graph.parent.glob(f"{graph.name}*")) / 1e9
        options.enable_cpu_mem_arena = gigabytes < 1
        options.add_session_config_entry("session.disable_prepacking", str(int(gigabytes > 2)))
    try:
        session = onnxruntime.InferenceSession(str(graph), options, providers=[provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no base class
        kind = BundleError if isinstance(provider, str) else DeviceError
        raise kind(f"{ENGINE} cannot load {graph}: {error}") from error
    abandon_on_fork(session)
    return session


def _cuda_session(graph: Path, index: int) -> Any:
    session = open_session(graph, 1, (_CUDA, {"device_id": index, "use_tf32": 0}))
    if _CUDA not in session.get_providers():
        raise DeviceError(
            f"{ENGINE} could not start its CUDA provider, and would run on the CPU. Its own message above names what "
            "is missing: the NVIDIA driver, CUDA or cuDNN"
        )
    return session
