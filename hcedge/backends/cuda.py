"""ONNX Runtime's CUDA provider, with one CUDA graph for each bucketed shape."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.backends.gpu.backend import STARTING, GpuBackend, with_fitting_batch
from hcedge.backends.gpu.driver import OUT_OF_MEMORY, SMALL_BATCH, Gpu, UnusableGpuError
from hcedge.backends.gpu.runner import Launch, Program, Shapes
from hcedge.backends.ort import ENGINE, REMOVE_BOTH_WHEELS, open_session
from hcedge.backends.request import Request
from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError, OutOfMemoryError, UnavailableError, install_command
from hcedge.host.progress import log

# isort: split
import onnxruntime  # `hcedge.backends.ort` has checked that it is whole.

PROVIDER = f"{ENGINE} with its CUDA provider"

_CUDA = "CUDAExecutionProvider"
_LAST_CUDA_12_INSTALL = 'run `pip install "onnxruntime-gpu[cuda,cudnn]<1.27" "cuda-bindings<13"`'
# Earlier releases reuse host memory that a captured Concat, Split or MatMul reads again at every replay, so one shape's
# CUDA graph is spoilt by the next shape (microsoft/onnxruntime pull request 32121).
_FIRST_SAFE_CAPTURE = (1, 32)
_INSTALL_LIBRARIES = 'For CUDA and cuDNN, run `pip install "onnxruntime-gpu[cuda,cudnn]"`'
_ONE_CONVOLUTION = Path(__file__).with_name("gpu") / "convolution.onnx"  # It computes y = Conv(x, w).
# As protobuf writes them, these are a node's operator name and the attribute of a Cast to FP16.
_CONVOLUTION, _CAST_TO_HALF = b"\x22\x04Conv", b"\x0a\x02to\x18\x0a"
# Only a run that waits for its stream frees the pinned buffers of the runs before it, a few hundred bytes each. That
# wait spins, so most runs leave it to the runner's event. A CUDA graph's replay takes no such buffers.
_RUNS_BETWEEN_WAITS = 64
_WARNING, _ERROR = 2, 3  # ONNX Runtime's log levels.
_OPTIONS = {
    "use_tf32": 0,  # What the graph keeps in FP32 must be FP32.
    "enable_skip_layer_norm_strict_mode": 1,  # The fused LayerNorm then keeps its statistics in FP32.
    "cudnn_conv_algo_search": "HEURISTIC",  # The default search times every algorithm for every shape.
}


def require_cuda(index: int) -> Gpu:
    """Return the GPU, once it is sure that the CUDA provider can use it."""
    if _CUDA not in onnxruntime.get_available_providers():
        raise UnavailableError(
            f"this ONNX Runtime is the CPU build: {REMOVE_BOTH_WHEELS}, then {install_command('gpu')}"
        )
    gpu = Gpu(index)
    if built_for := getattr(onnxruntime, "cuda_version", None):
        gpu.require_driver(ENGINE, int(built_for.partition(".")[0]), _LAST_CUDA_12_INSTALL)
    with redirect_stdout(sys.stderr):  # It prints what it cannot find, and stdout is for results.
        onnxruntime.preload_dlls()
    # The GPU wheel lists CUDA even where it cannot start, and from 1.28 it misses cuDNN only when an operator needs it.
    with STARTING:
        inputs = {"x": np.ones((1, 8, 16, 16), np.float32), "w": np.ones((8, 8, 3, 3), np.float32)}
        session = _session(_ONE_CONVOLUTION, gpu, {})
        with _device_errors("run a convolution"):
            session.run(None, inputs)
        del session  # Freeing it waits for the whole GPU too.
    return gpu


def open_cuda(request: Request, variant: Variant, index: int) -> GpuBackend:
    """Open the fastest form that passes the check on the device. Fused operators go first, and then CUDA graphs."""
    gpu = require_cuda(index)
    if variant.precision == "int8":
        log.warning("The CUDA provider only simulates INT8, more slowly than it runs FP16. Real INT8 needs TensorRT")
    has_fused = any(graph.cuda for graph in variant.graphs.values())
    can_capture = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= _FIRST_SAFE_CAPTURE
    *faster, plainest = dict.fromkeys([(has_fused, can_capture), (False, can_capture), (False, False)])

    def open_form(fused: bool, capture: bool, max_batch: int) -> GpuBackend:
        programs = {
            name: partial(CudaProgram, graph.open(request.folder, fused=fused), capture, max_batch > SMALL_BATCH)
            for name, graph in variant.graphs.items()
        }
        return GpuBackend(request, variant, gpu, PROVIDER, programs, max_batch)

    def open_at(max_batch: int) -> GpuBackend:
        for fused, capture in faster:
            try:
                return open_form(fused, capture, max_batch)
            except OutOfMemoryError:
                raise
            except DeviceError as error:
                lost = "fused operators" if fused else "CUDA graphs"
                log.warning("Trying again without %s, which is slower. With them: %s", lost, error)
        return open_form(*plainest, max_batch)

    return with_fitting_batch(request, gpu, open_at)


class CudaProgram(Program):
    """ONNX Runtime keeps its CUDA graphs by thread, and would capture them again for every new caller.

    A convolution keeps its cuDNN plan for the last shape only. So a graph with convolutions is never captured, and if
    the GPU `has_room`, each of its shapes gets a session of its own, which plans once.
    """

    needs_own_thread = True

    def __init__(self, graph: GraphFile, capture: bool, has_room: bool, gpu: Gpu, stream: Any) -> None:
        self._graph, self._gpu, self._name = graph, gpu, graph.source.name
        self._options: dict[str, object] = {"user_compute_stream": int(stream)}
        self._sessions: list[Any] = []  # For each shape. A launch holds none itself, so `close` frees them all.
        self._shared_session: Any = None
        self._captures = False
        if _CONVOLUTION in (onnx := graph.path.read_bytes()):
            # Without TF32, cuDNN gets no tensor cores for FP16 either. TF32 is as exact as FP16, with FP32's range.
            self._options |= {"use_tf32": int(_CAST_TO_HALF in onnx), "arena_extend_strategy": "kSameAsRequested"}
            if has_room:
                return
        elif capture:
            try:
                self._shared_session = _session(graph.path, gpu, self._options | {"enable_cuda_graph": 1})
                self._captures = True
            except OutOfMemoryError:
                raise
            except DeviceError as error:  # It refuses a graph that has an operator for the CPU only.
                log.warning("%s runs without a CUDA graph, which adds latency: %s", self._name, error)
        self._shared_session = self._shared_session or _session(graph.path, gpu, self._options)

    def prepare(self, shapes: Shapes, addresses: Mapping[str, int]) -> Launch:
        """With CUDA graphs, the first launch captures the shape's graph, and later launches replay it."""
        signature, index = self._graph.signature, len(self._sessions)
        self._sessions.append(self._shared_session or _session(self._graph.path, self._gpu, self._options))
        with _device_errors(f"bind the tensors of {self._name}"):
            binding = self._sessions[index].io_binding()
            for bind, tensors in ((binding.bind_input, signature.inputs), (binding.bind_output, signature.outputs)):
                for name, tensor in tensors.items():
                    bind(name, "cuda", self._gpu.index, np.dtype(tensor.dtype).type, shapes[name], addresses[name])
        queued, waiting, runs = onnxruntime.RunOptions(), onnxruntime.RunOptions(), itertools.count(1)
        queued.add_run_config_entry("gpu_graph_id", str(index + 1))
        queued.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def launch() -> None:
            waits = not self._captures and next(runs) % _RUNS_BETWEEN_WAITS == 0
            with _device_errors(f"run {self._name}"):
                self._sessions[index].run_with_iobinding(binding, waiting if waits else queued)

        return launch

    def close(self) -> None:
        self._sessions.clear()
        self._shared_session = None


def _session(graph: Path, gpu: Gpu, options: Mapping[str, object]) -> Any:
    """Naming a device makes ONNX Runtime warn that no plugin provides it, so GPU 0 is left as the default."""
    device = {"device_id": gpu.index} if gpu.index else {}
    if device:
        onnxruntime.set_default_logger_severity(_ERROR)
    try:
        with _device_errors("start"):
            session = open_session(graph, 1, (_CUDA, {**_OPTIONS, **device, **options}))
    finally:
        if device:
            onnxruntime.set_default_logger_severity(_WARNING)
    if _CUDA not in session.get_providers():
        raise UnusableGpuError(
            f"{ENGINE} could not start its CUDA provider, and would run on the CPU. Its own message above names what "
            f"is missing. {_INSTALL_LIBRARIES}"
        )
    return session


@contextmanager
def _device_errors(step: str) -> Iterator[None]:
    """ONNX Runtime's errors share no base class, and only their text tells what is lacking."""
    try:
        yield
    except Exception as error:
        message = f"the CUDA provider cannot {step}: {error}"
        if re.search("failed to allocate|out of memory|ALLOC_FAILED", str(error), re.IGNORECASE):
            raise OutOfMemoryError(f"{message}. {OUT_OF_MEMORY}") from error
        if "cuDNN is unavailable" in str(error):
            raise UnusableGpuError(f"{message}. {_INSTALL_LIBRARIES}") from error
        raise DeviceError(message) from error
