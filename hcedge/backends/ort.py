"""ONNX Runtime's sessions, and the backend that runs them on the CPU."""

from pathlib import Path
from typing import Any

from hcedge.backends.cpu import Run, SharedCpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.errors import BundleError, DeviceError, MissingExtraError, install_command, needs_extra
from hcedge.host.machine import usable_cores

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


class CpuBackend(SharedCpuBackend):
    engine = ENGINE

    def _load(self, name: str, graph: GraphFile, threads: int, *, twin: bool) -> Run:
        session = open_session(graph.path, threads, arena=not twin, save_memory=graph.signature.save_memory)
        outputs = list(graph.signature.outputs)
        return lambda batch: dict(zip(outputs, session.run(outputs, batch), strict=True))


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
