"""ONNX Runtime, on the CPU or through its CUDA provider."""

import copy
import ctypes
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import gpu_workers
from hcedge.errors import BundleError, DeviceError, UnavailableError, install_command, needs_extra
from hcedge.host.forks import refuse_forked
from hcedge.host.machine import cpu_name, usable_cores
from hcedge.inference.towers import text_inputs

with needs_extra("cpu", "running a model"):
    import onnxruntime

ENGINE = f"ONNX Runtime {onnxruntime.__version__}"

_CUDA = "CUDAExecutionProvider"


class Sessions(ABC):
    """The graphs `image`, `text` and `head`, with their inputs cut into runs of a useful size."""

    _frames_per_run: int
    _tokens_per_run: int
    _padding_per_run: int
    _sessions: dict[str, Any]

    def encode(self, pixels: Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
        return self.encode_frames(pixels), self.encode_windows(windows)

    def encode_frames(self, pixels: Pixels) -> Floats:
        step = max(self._frames_per_run * 224 * 224 // pixels[0, ..., 0].size, 1)
        return np.concatenate([self._run("image", pixels=pixels[i : i + step]) for i in range(0, len(pixels), step)])

    def encode_windows(self, windows: Sequence[Tokens]) -> Floats:
        groups = list(self._by_length(windows))
        features = np.concatenate([self._run("text", **text_inputs([windows[i] for i in group])) for group in groups])
        return features[np.argsort(np.concatenate(groups))]

    def score(self, image_features: Floats, text_features: Floats) -> Floats:
        return self._run("head", image_features=image_features, text_features=text_features)

    @abstractmethod
    def _run(self, graph: str, **inputs: Any) -> Floats: ...

    def _by_length(self, windows: Sequence[Tokens]) -> Iterator[list[int]]:
        """Indices in groups of like length, so that little work goes into padding."""
        group: list[int] = []
        for index in sorted(range(len(windows)), key=lambda i: len(windows[i])):
            padding = sum(len(windows[index]) - len(windows[i]) for i in group)
            if group and (
                (len(group) + 1) * len(windows[index]) > self._tokens_per_run or padding > self._padding_per_run
            ):
                yield group
                group = []
            group.append(index)
        yield group


class CpuBackend(Sessions):
    _frames_per_run, _tokens_per_run, _padding_per_run = 2, 128, 16
    _single_threaded: "CpuBackend | None"

    def __init__(self, graphs: Mapping[str, Path], threads: int | None = None, *, bulk: bool = False) -> None:
        self.hardware, self.workers = f"{cpu_name()}, {ENGINE}", threads or usable_cores()
        self._threads = 1 if bulk else self.workers
        self._graphs = {name: path.resolve() for name, path in graphs.items()}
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
                towers = {
                    name: open_session(path, 1, arena=False) for name, path in self._graphs.items() if name != "head"
                }
                twin._sessions = self._sessions | towers
                self._single_threaded = twin
        return self._single_threaded or self

    def close(self) -> None:
        self._sessions, self._single_threaded = {}, None

    def _open(self) -> None:
        self._sessions = {name: open_session(path, self._threads) for name, path in self._graphs.items()}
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
            return [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, self._graphs.values())]
        except OSError:
            return None

    def _run(self, graph: str, **inputs: Any) -> Floats:
        self._follow_fork()
        result: Floats = self._sessions[graph].run(None, inputs)[0]
        return result


class CudaBackend(Sessions):
    _frames_per_run, _tokens_per_run, _padding_per_run = 8, 256, 256

    def __init__(self, graphs: Mapping[str, Path], index: int) -> None:
        self.hardware = f"GPU {index}, {ENGINE} with its CUDA provider"
        self._index, self._process, self.workers = index, os.getpid(), gpu_workers()
        self._sessions = {name: _cuda_session(path, index) for name, path in graphs.items()}

    def single_threaded(self) -> "CudaBackend":
        return self

    def close(self) -> None:
        self._sessions = {}

    def _run(self, graph: str, **inputs: Any) -> Floats:
        refuse_forked(self._process)
        session = self._sessions[graph]
        binding = session.io_binding()  # one for each call, so that threads share nothing
        try:
            for name, array in inputs.items():
                binding.bind_cpu_input(name, np.ascontiguousarray(array))
            binding.bind_output(session.get_outputs()[0].name, "cuda", self._index)
            session.run_with_iobinding(binding)
            result: Floats = binding.copy_outputs_to_cpu()[0]
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise DeviceError(f"the CUDA provider failed: {error}. If memory ran out, lower batch_size") from error
        return result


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
    graph: Path, threads: int | None = None, provider: Any = "CPUExecutionProvider", *, arena: bool = True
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
    if graph.stem == "head":
        # For the full cross head, an arena would hold twice its largest tensor, and packing twice its FP32 weights.
        gigabytes = sum(path.stat().st_size for path in graph.parent.glob("head.*")) / 1e9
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


def abandon_on_fork(owner: object) -> None:
    """Never free this owner of sessions in a forked child: that would wait for ever on threads that were not copied."""
    _SESSION_OWNERS.add(owner)


def _abandon_sessions() -> None:
    for owner in _SESSION_OWNERS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


_SESSION_OWNERS: "weakref.WeakSet[object]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
