"""Choosing a device and a variant, and opening them. A device's software is imported only when it is tried."""

import logging
import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from hcedge.backends import Backend
from hcedge.backends.gpu.driver import UnusableGpuError
from hcedge.backends.request import VARIANTS
from hcedge.backends.request import Request as Request
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError, MissingExtraError, UnavailableError, install_command
from hcedge.host.machine import cpu_name, usable_cores
from hcedge.host.progress import log

_Found = TypeVar("_Found")


class Device(NamedTuple):
    """A kind of device. Both functions take its index, and raise `UnavailableError` if it is absent."""

    describe: Callable[[int], str]
    open: Callable[[Request, Variant, int], Backend]


def load_device(kind: str) -> Device:
    if kind == "tensorrt":
        from hcedge.backends.trt.opening import open_tensorrt, require_tensorrt

        return Device(lambda index: "{.name}, {.name}".format(*require_tensorrt(index)), open_tensorrt)
    if kind == "cuda":
        if not find_spec("onnxruntime"):
            raise UnavailableError(f"onnxruntime-gpu is not installed: {install_command('gpu')}")
        from hcedge.backends import cuda

        return Device(lambda index: f"{cuda.require_cuda(index).name}, {cuda.PROVIDER}", cuda.open_cuda)
    from hcedge.backends import ort

    return Device(lambda _: f"{cpu_name()}, {usable_cores()} threads, {ort.ENGINE}", _open_cpu)


def parse_device(device: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"auto|cpu|(?:cuda|tensorrt)(?::(\d+))?", device)):
        raise DeviceError(f"unknown device {device!r}: use auto, cpu, cuda[:N] or tensorrt[:N]")
    return device.partition(":")[0], int(match[1] or 0)


def choose(device: str, attempt: Callable[[str, int], _Found]) -> tuple[str, _Found, dict[str, Exception]]:
    """Return the first kind of device that is present, what `attempt` gave for it, and what the others raised.

    `auto` passes over a device that is absent, never over one that is there and fails.
    """
    chosen, index = parse_device(device)
    absent: dict[str, Exception] = {}
    for kind in VARIANTS if chosen == "auto" else (chosen,):
        try:
            return kind, attempt(kind, index), absent
        except (UnavailableError, MissingExtraError) as error:
            if chosen != "auto":
                raise
            absent[kind] = error
    raise UnavailableError(_with_reasons("no device can run this bundle.", absent))


def open_backend(request: Request, device: str) -> tuple[str, Variant, Backend]:
    """Return the device's name, its best variant, and that variant loaded on it."""

    def attempt(kind: str, index: int) -> tuple[str, Variant, Backend]:
        variant = request.variants(kind)[0]
        return kind if kind == "cpu" else f"{kind}:{index}", variant, load_device(kind).open(request, variant, index)

    _, (name, variant, backend), absent = choose(device, attempt)
    if all(held.target == "cpu" for held in request.bundle.variants):  # Nobody expects a GPU to run this bundle.
        absent = {}
    level = logging.WARNING if any(isinstance(error, UnusableGpuError) for error in absent.values()) else logging.INFO
    log.log(level, "%s", _with_reasons(f"Running {variant.name} on {backend.hardware}", absent))
    return name, variant, backend


def _with_reasons(message: str, absent: dict[str, Exception]) -> str:
    return "\n  ".join([message, *(f"Not {kind}: {error}" for kind, error in absent.items())])


def _open_cpu(request: Request, variant: Variant, _: int) -> Backend:
    from hcedge.backends.ort import CpuBackend

    if variant.target != "cpu" and request.target == "auto":
        log.warning("%s is made for a GPU. On a CPU it is right but slow", variant.name)
    graphs = {name: graph.open(request.folder) for name, graph in variant.graphs.items()}
    return CpuBackend(graphs, request.threads, bulk=request.bulk)
