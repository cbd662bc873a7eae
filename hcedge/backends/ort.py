"""ONNX Runtime's sessions, and the backend that runs them on the CPU."""

import copy
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hcedge.backends import CLOSED, Backend, Batch, PaddedBatch
from hcedge.bundle.graphs import GraphFile
from hcedge.errors import BundleError, DeviceError, InferenceError, MissingExtraError, install_command, needs_extra
from hcedge.host.forks import PerProcess
from hcedge.host.machine import cpu_name, usable_cores

with needs_extra("cpu", "running a model"):
    import onnxruntime

REMOVE_BOTH_WHEELS = "run `pip uninstall -y onnxruntime onnxruntime-gpu`"
"""The two wheels share their files, so removing only one of them breaks the other."""

if not hasattr(onnxruntime, "InferenceSession"):
    raise MissingExtraError(
        f"ONNX Runtime's files are missing, as happens when one of its two wheels is removed: {REMOVE_BOTH_WHEELS}, "
        f"then {install_command('cpu')}, or use the extra gpu for its CUDA provider",
        name="onnxruntime",
    )

ENGINE = f"ONNX Runtime {onnxruntime.__version__}"

_MOST_CALL_THREADS = 8  # On 16 cores, one meme took 19 ms with 16 threads and 16 ms with 8.


class _Sessions:
    """One process's sessions, by graph and by whether they belong to the single-threaded twin."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(threads, "hcedge-run")
        self.open: dict[tuple[str, bool], Any] = {}


class CpuBackend(Backend):
    """With `bulk`, only single-threaded sessions are loaded."""

    max_batch = None

    def __init__(self, graphs: Mapping[str, GraphFile], threads: int | None = None, *, bulk: bool = False) -> None:
        self.hardware, self.workers = f"{cpu_name()}, {ENGINE}", threads or usable_cores()
        self.call_threads = 1 if bulk else min(self.workers, _MOST_CALL_THREADS)
        self.signatures = {name: graph.signature for name, graph in graphs.items()}
        self._graphs, self._is_twin = dict(graphs), False
        self._sessions = PerProcess(partial(_Sessions, self.call_threads))
        self._twin: CpuBackend | None = None
        with ThreadPoolExecutor() as pool:  # Every graph is checked now, also one that is loaded later.
            list(pool.map(lambda graph: graph.path, graphs.values()))
        for name, signature in self.signatures.items():
            if not signature.lazy:
                self._session(name, twin=False)
        if self.call_threads > 1:
            self._twin = copy.copy(self)
            self._twin._is_twin = True

    def single_threaded(self) -> "CpuBackend":
        """Return a twin whose graphs run on the caller's thread alone. Cores that never wait for each other do more.

        The twin holds a graph's weights a second time, so it loads each graph when it first runs it.
        """
        return self._twin or self

    def close(self) -> None:
        """A call that is running keeps its session until it ends."""
        self._graphs.clear()
        self._sessions.get().open.clear()
        self._sessions.get().pool.shutdown(wait=False)

    def submit(self, name: str, batch: PaddedBatch) -> Callable[[], Batch]:
        """A lone call's runs of a graph with `spreads_runs` go side by side, on one thread each."""
        if self.signatures[name].spreads_runs and self._twin:
            with suppress(RuntimeError):  # A pool takes no work once the main thread has ended.
                return self._sessions.get().pool.submit(self._run, name, batch.arrays()).result
        outputs = self._run(name, batch.arrays())
        return lambda: outputs

    def _run(self, name: str, batch: Batch) -> Batch:
        signature = self.signatures[name]
        session = self._session(name, twin=self._is_twin and not (signature.save_memory or signature.spreads_runs))
        outputs = list(signature.outputs)
        try:
            return dict(zip(outputs, session.run(outputs, batch), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise InferenceError(f"{ENGINE} failed to run the {name} graph: {error}") from error

    def _session(self, name: str, *, twin: bool) -> Any:
        sessions = self._sessions.get()
        if (name, twin) not in sessions.open:
            with sessions.lock:
                if (name, twin) not in sessions.open:
                    sessions.open[name, twin] = self._load(name, twin=twin)
        return sessions.open[name, twin]

    def _load(self, name: str, *, twin: bool) -> Any:
        if (graph := self._graphs.get(name)) is None:
            raise ValueError(CLOSED)
        threads = 1 if twin or graph.signature.spreads_runs else self.call_threads
        return open_session(graph.path, threads, arena=not twin, save_memory=graph.signature.save_memory)


def open_session(
    graph: Path,
    threads: int | None = None,
    provider: Any = "CPUExecutionProvider",
    *,
    arena: bool = True,
    save_memory: bool = False,
) -> Any:
    """Load a graph. A GPU's provider is a pair of its name and its options.

    An arena keeps the largest buffers of all concurrent runs, which adds up over many workers.
    """
    onnxruntime.disable_telemetry_events()  # An application may have imported it before hcedge.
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
    except Exception as error:  # ONNX Runtime's errors share no base class.
        kind = BundleError if isinstance(provider, str) else DeviceError
        raise kind(f"{ENGINE} cannot load {graph.name}: {error}") from error
    return session
