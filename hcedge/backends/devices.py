"""Choosing a device and a variant, and opening them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np

from hcedge.backends import Backend, EngineOptions
from hcedge.backends.probes import probe_errors
from hcedge.bundle.index import Bundle, Variant
from hcedge.errors import DeviceError, MissingExtraError, UnavailableError, install_command
from hcedge.host.progress import log

# What each device can run, the best first. On a GPU, INT8 gains little at batch 1.
VARIANTS = {
    "tensorrt": ("nvidia-fp16", "nvidia-int8", "nvidia-fp32"),
    "cuda": ("nvidia-fp16", "nvidia-fp32", "cpu-fp32", "nvidia-int8"),
    "cpu": ("cpu-int8", "cpu-fp32", "nvidia-fp32", "nvidia-fp16", "nvidia-int8"),
}


@dataclass(frozen=True)
class Request:
    folder: Path
    bundle: Bundle
    precision: str = "auto"
    target: str = "auto"
    threads: int | None = None
    engine_options: EngineOptions = EngineOptions()  # noqa: RUF009
    bulk: bool = False

    def variants(self, kind: str) -> list[Variant]:
        """Those that fit the request and run on this kind of device, the best first."""
        fitting = {
            variant.name: variant
            for variant in self.bundle.variants
            if self.precision in ("auto", variant.precision) and self.target in ("auto", variant.target)
        }
        if not (runnable := [fitting[name] for name in VARIANTS[kind] if name in fitting]):
            wanted = "".join(f"{word} " for word in (self.target, self.precision) if word != "auto")
            held = ", ".join(variant.name for variant in self.bundle.variants)
            raise UnavailableError(f"{self.folder} has no {wanted}variant for {kind}, only {held}")
        return runnable


def parse_device(device: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"auto|cpu|(?:cuda|tensorrt)(?::(\d+))?", device)):
        raise DeviceError(f"unknown device {device!r}: use auto, cpu, cuda[:N] or tensorrt[:N]")
    return device.partition(":")[0], int(match[1] or 0)


def open_backend(request: Request, device: str) -> tuple[str, Variant, Backend]:
    """`auto` passes over a device that is absent, never over one that is there and fails."""
    chosen, index = parse_device(device)
    passed_over = []
    for kind in VARIANTS if chosen == "auto" else (chosen,):
        try:
            variant = request.variants(kind)[0]
            backend = _OPENERS[kind](request, variant, index)
        except (UnavailableError, MissingExtraError) as error:
            if chosen != "auto":
                raise
            passed_over.append(f"Not {kind}: {error}")
        else:
            log.info("%s", "\n  ".join([f"Running {variant.name} on {backend.hardware}", *passed_over]))
            return kind if kind == "cpu" else f"{kind}:{index}", variant, backend
    raise UnavailableError("\n  ".join(["no device can run this bundle.", *passed_over]))


def open_tensorrt(request: Request, variant: Variant, index: int) -> Backend:
    from hcedge.backends.trt.library import installed_module, load_library

    installed_module()
    from hcedge.backends.trt.backend import TensorRtBackend
    from hcedge.backends.trt.engines import variant_engines
    from hcedge.backends.trt.gpu import Gpu

    gpu = Gpu(index)  # before TensorRT itself, which takes long to load
    try:
        variant.verify(request.folder)
        library = load_library()
    except BaseException:
        gpu.close()
        raise
    engines = variant_engines(request.folder, variant, library, gpu.name, request.engine_options)

    def record(verified: bool) -> None:
        for engine in engines.values():
            engine.mark(verified=verified)

    return _checked(TensorRtBackend(gpu, engines), request, variant, record)


def cuda_provider(index: int) -> ModuleType:
    """The ONNX Runtime backends, once it is sure that they can use this GPU."""
    if not find_spec("onnxruntime"):
        raise UnavailableError(f"onnxruntime-gpu is not installed: {install_command('gpu')}")
    from hcedge.backends import ort

    ort.require_cuda(index)
    return ort


def _open_cuda(request: Request, variant: Variant, index: int) -> Backend:
    backend = cuda_provider(index).CudaBackend(variant.verify(request.folder), index)
    if variant.precision == "int8":
        log.warning("The CUDA provider only simulates INT8, more slowly than it runs FP16. Real INT8 needs TensorRT")
    return _checked(backend, request, variant, lambda _: None)


def _open_cpu(request: Request, variant: Variant, _: int) -> Backend:
    from hcedge.backends.ort import CpuBackend

    if variant.target != "cpu" and request.target == "auto":
        log.warning("%s is made for a GPU. On a CPU it is right but slow", variant.name)
    graphs = {name: graph.open(request.folder) for name, graph in variant.graphs.items()}
    return CpuBackend(graphs, request.threads, bulk=request.bulk)


_OPENERS = {"tensorrt": open_tensorrt, "cuda": _open_cuda, "cpu": _open_cpu}


def _checked(backend: Backend, request: Request, variant: Variant, record: Callable[[bool], None]) -> Backend:
    """Refuse a backend that misses the bundle's probes."""
    try:
        with np.load(request.bundle.probes.verify(request.folder), allow_pickle=False) as arrays:
            errors = probe_errors(backend, dict(arrays), {name: graph.probes for name, graph in variant.graphs.items()})
        misses = [
            f"{name} error {errors[name]:.3g}, at most {graph.probe_limit:.3g} allowed"
            for name, graph in variant.graphs.items()
            if not errors[name] <= graph.probe_limit  # Written this way so that NaN is a miss.
        ]
        record(not misses)
        if misses:
            raise DeviceError(
                f"{variant.name} gives wrong answers on {backend.hardware}, and is refused: {'; '.join(misses)}. "
                "Try another --precision or --device, or another version of TensorRT or ONNX Runtime"
            )
    except BaseException:
        backend.close()
        raise
    return backend
