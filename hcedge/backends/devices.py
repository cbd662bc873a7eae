"""Choosing a device and a variant, and opening them. A device's software is imported only when it is tried."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Generic, TypeVar

from hcedge.backends import Backend
from hcedge.backends.gpu.driver import UnusableGpuError
from hcedge.backends.request import VARIANTS as VARIANTS
from hcedge.backends.request import Request as Request
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError, MissingExtraError, UnavailableError, install_command
from hcedge.host.progress import log

_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Choice(Generic[_Found]):
    """The first kind of device that is present, and why each one before it was passed over."""

    kind: str
    found: _Found
    reasons: list[str]
    left_a_gpu: bool
    """Whether any of them has its software installed but cannot use it."""


def parse_device(device: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"auto|cpu|(?:cuda|tensorrt)(?::(\d+))?", device)):
        raise DeviceError(f"unknown device {device!r}: use auto, cpu, cuda[:N] or tensorrt[:N]")
    return device.partition(":")[0], int(match[1] or 0)


def choose(device: str, attempt: Callable[[str, int], _Found]) -> Choice[_Found]:
    """Try each kind of device. `auto` passes over one that is absent, never over one that is there and fails."""
    chosen, index = parse_device(device)
    reasons: list[str] = []
    left_a_gpu = False
    for kind in VARIANTS if chosen == "auto" else (chosen,):
        try:
            return Choice(kind, attempt(kind, index), reasons, left_a_gpu)
        except (UnavailableError, MissingExtraError) as error:
            if chosen != "auto":
                raise
            reasons.append(f"Not {kind}: {error}")
            left_a_gpu |= isinstance(error, UnusableGpuError)
    raise UnavailableError("\n  ".join(["no device can run this bundle.", *reasons]))


def open_backend(request: Request, device: str) -> tuple[str, Variant, Backend]:
    """Return the device's name, its best variant, and that variant loaded on it."""

    def attempt(kind: str, index: int) -> tuple[str, Variant, Backend]:
        variant = request.variants(kind)[0]
        return kind if kind == "cpu" else f"{kind}:{index}", variant, _OPENERS[kind](request, variant, index)

    choice = choose(device, attempt)
    _, variant, backend = choice.found
    message = "\n  ".join([f"Running {variant.name} on {backend.hardware}", *choice.reasons])
    log.log(logging.WARNING if choice.left_a_gpu else logging.INFO, "%s", message)
    return choice.found


def cuda_module() -> ModuleType:
    if not find_spec("onnxruntime"):
        raise UnavailableError(f"onnxruntime-gpu is not installed: {install_command('gpu')}")
    from hcedge.backends import cuda

    return cuda


def _open_tensorrt(request: Request, variant: Variant, index: int) -> Backend:
    from hcedge.backends.trt.opening import open_tensorrt

    return open_tensorrt(request, variant, index)


def _open_cuda(request: Request, variant: Variant, index: int) -> Backend:
    backend: Backend = cuda_module().open_cuda(request, variant, index)
    return backend


def _open_cpu(request: Request, variant: Variant, _: int) -> Backend:
    from hcedge.backends.ort import CpuBackend

    if variant.target != "cpu" and request.target == "auto":
        log.warning("%s is made for a GPU. On a CPU it is right but slow", variant.name)
    graphs = {name: graph.open(request.folder) for name, graph in variant.graphs.items()}
    return CpuBackend(graphs, request.threads, bulk=request.bulk)


_OPENERS = {"tensorrt": _open_tensorrt, "cuda": _open_cuda, "cpu": _open_cpu}
