"""A strict stand-in for the CUDA provider of `onnxruntime-gpu`: real CPU sessions, on the stand-in driver's memory.

Its rules come from ONNX Runtime's `cuda_execution_provider.cc`, `cuda_graph.cc`, `cuda_stream_handle.cc`, `conv.cc`,
`inference_session.cc` and `onnxruntime_pybind_state.cc`.
"""

import inspect
import sys
import threading
from pathlib import Path

import onnxruntime
import pytest

from tests.standins import tensorrt
from tests.standins.driver import require

CUDA = "CUDAExecutionProvider"
_OPTIONS = {
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "device_id",
    "enable_cuda_graph",
    "enable_skip_layer_norm_strict_mode",
    "use_tf32",
    "user_compute_stream",
}
_RealSession = onnxruntime.InferenceSession
_HALF = 10  # ONNX's number for FP16.


class Provider:
    """What a test can watch and break. The GPU wheel lists CUDA whether or not it can start."""

    def __init__(self, monkeypatch):
        self.starts, self.has_cudnn, self.log_level = True, True, 2
        self.plans, self.waits = [], []  # The graphs whose convolutions were planned, and whose runs waited.
        self.sessions, self.captures, self.launches = [], [], []
        self.unloadable, self.partly_on_cpu, self.breaks_capture = set(), set(), False
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
        monkeypatch.setattr(onnxruntime, "InferenceSession", self._open)
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
        monkeypatch.setattr(onnxruntime, "set_default_logger_severity", lambda n: setattr(self, "log_level", n))
        monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
        monkeypatch.setattr(onnxruntime, "__version__", "1.32.0")

    def _open(self, path, options, providers, **settings):
        real = _RealSession(path, options, providers=["CPUExecutionProvider"], **settings)
        if isinstance(providers[0], str):
            return real
        name, chosen = Path(path).stem, providers[0][1]
        require(set(chosen) <= _OPTIONS, "the options must be known")
        nodes = pytest.importorskip("onnx").load(path, load_external_data=False).graph.node
        convolves = any(node.op_type == "Conv" for node in nodes)
        if any(node.op_type == "Cast" and node.attribute[0].i == _HALF for node in nodes):
            require(chosen["use_tf32"] or not convolves, "without TF32, an FP16 convolution gets no tensor cores")
        else:
            require(not chosen["use_tf32"], "TF32 would round an FP32 graph")
        require(not (convolves and chosen.get("enable_cuda_graph")), "a CUDA graph would outlive its cuDNN plans")
        if "device_id" in chosen and self.log_level <= 2:
            print(f"No registered plugin EP device found for '{CUDA}'", file=sys.stderr)
        if name in self.unloadable or (name in self.partly_on_cpu and chosen.get("enable_cuda_graph")):
            raise RuntimeError(f"a node of {name} has no CUDA kernel")
        self.sessions.append((name, chosen))
        tensorrt._world.objects.add(session := _Session(self, name, real, chosen, convolves))
        return session


class _Binding:
    def __init__(self, device):
        self.device, self.shapes, self.addresses = device, {}, {}

    def bind_input(self, *arguments):
        self._bind(onnxruntime.IOBinding.bind_input, arguments)

    def bind_output(self, *arguments):
        self._bind(onnxruntime.IOBinding.bind_output, arguments)

    def _bind(self, real, arguments):
        given = inspect.signature(real).bind(self, *arguments).arguments
        require((given["device_type"], given["device_id"]) == ("cuda", self.device), "tensors are on the session's GPU")
        tensorrt._world.driver._array(given["buffer_ptr"], given["element_type"], given["shape"])
        self.shapes[given["name"]], self.addresses[given["name"]] = given["shape"], given["buffer_ptr"]


class _Session:
    def __init__(self, provider, name, real, options, convolves):
        self._provider, self._name, self._real, self._options, self._graphs = provider, name, real, options, {}
        self._convolves, self._planned_for = convolves, None
        self.pinned_buffers = 0

    def run(self, output_names, input_feed):
        self._plan({name: array.shape for name, array in input_feed.items()})
        return self._real.run(output_names, input_feed)

    def _plan(self, shapes):
        """From 1.28, cuDNN is missed only here. A convolution keeps the plan for its last shape only."""
        if self._convolves and shapes != self._planned_for:
            if not self._provider.has_cudnn:
                raise RuntimeError("cuDNN is unavailable or disabled for CUDA Execution Provider: dlopen failed")
            self._planned_for = shapes
            self._provider.plans.append(self._name)

    def get_providers(self):
        return [CUDA] * self._provider.starts + ["CPUExecutionProvider"]

    def io_binding(self):
        return _Binding(self._options.get("device_id", 0))

    def run_with_iobinding(self, iobinding, run_options):
        provider, driver, name, real = self._provider, tensorrt._world.driver, self._name, self._real
        shapes, addresses = dict(iobinding.shapes), dict(iobinding.addresses)
        if self._options.get("enable_cuda_graph"):
            key = threading.get_ident(), run_options.get_run_config_entry("gpu_graph_id")  # Graphs are kept by thread.
            if key not in self._graphs:
                if provider.breaks_capture:
                    raise RuntimeError("CUDA failure 900: operation not permitted when stream is capturing")
                keeps_buffers = int(onnxruntime.__version__.split(".")[1]) >= 32
                require(keeps_buffers or not self._graphs, "a second shape spoils the first one's CUDA graph")
                self._graphs[key] = shapes, addresses
                provider.captures.append(name)
            shapes, addresses = self._graphs[key]  # A replay ignores the binding.
        else:
            self._plan(shapes)
            self.pinned_buffers += 1
        provider.launches.append(name)
        stream = self._options["user_compute_stream"]
        with driver._lock:
            driver._enqueue(stream, lambda: tensorrt._compute(name, real, shapes, addresses), set(addresses.values()))
        if _setting(run_options, "disable_synchronize_execution_providers") != "1":
            driver.cuStreamSynchronize(driver._streams[stream])
            self.pinned_buffers = 0  # Nothing else frees them.
            provider.waits.append(name)


def _setting(run_options, name):
    try:
        return run_options.get_run_config_entry(name)
    except RuntimeError:
        return None
