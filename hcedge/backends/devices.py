"""Choosing a device and a variant, and opening them. A device's software is imported only when it is tried."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

from hcedge.backends import Backend
from hcedge.backends.gpu.driver import UnusableGpuError
from hcedge.backends.request import CPU_KINDS, VARIANTS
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
    if kind == "openvino":
        from hcedge.backends import openvino

        return Device(partial(_describe_cpu, openvino.ENGINE), openvino.open_openvino)
    from hcedge.backends import ort

    return Device(partial(_describe_cpu, ort.ENGINE), _open_cpu)


def parse_device(device: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"auto|cpu|openvino|(?:cuda|tensorrt)(?::(\d+))?", device)):
        raise DeviceError(f"unknown device {device!r}: use auto, cpu, openvino, cuda[:N] or tensorrt[:N]")
    return device.partition(":")[0], int(match[1] or 0)


def choose(device: str, attempt: Callable[[str, int], _Found]) -> tuple[str, _Found, dict[str, Exception]]:
    """Return the first kind of device that is present, what `attempt` gave for it, and what the others raised.

    `auto` passes over a device that is absent, never over one that is there and fails.
    """
    chosen, index = parse_device(device)
    absent: dict[str, Exception] = {}
    for kind in VARIANTS if chosen == "auto" else (chosen,):
        try:
            if kind == "openvino" and chosen == "auto" and not openvino_wins() and find_spec("onnxruntime"):
                raise UnavailableError("ONNX Runtime is faster on this CPU")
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
        name = kind if kind in CPU_KINDS else f"{kind}:{index}"
        return name, variant, load_device(kind).open(request, variant, index)

    _, (name, variant, backend), absent = choose(device, attempt)
    if all(held.target == "cpu" for held in request.bundle.variants):  # Nobody expects a GPU to run this bundle.
        absent = {}
    level = logging.WARNING if any(isinstance(error, UnusableGpuError) for error in absent.values()) else logging.INFO
    log.log(level, "%s", _with_reasons(f"Running {variant.name} on {backend.hardware}", absent))
    return name, variant, backend


def openvino_wins() -> bool:
    """Tell whether this CPU has AMX, with which OpenVINO reads captions faster than ONNX Runtime does.

    On Zen 5 it gains nothing, and with AVX2 alone it is much slower. The flags are read first, as its import is slow.
    """
    with suppress(OSError):
        return "amx_int8" in Path("/proc/cpuinfo").read_text()
    return False


def _describe_cpu(engine: str, _: int) -> str:
    return f"{cpu_name()}, {usable_cores()} threads, {engine}"


def _with_reasons(message: str, absent: dict[str, Exception]) -> str:
    return "\n  ".join([message, *(f"Not {kind}: {error}" for kind, error in absent.items())])


def _open_cpu(request: Request, variant: Variant, _: int) -> Backend:
    from hcedge.backends.ort import CpuBackend

    if variant.target != "cpu" and request.target == "auto":
        log.warning("%s is made for a GPU. On a CPU it is right but slow", variant.name)
    graphs = {name: graph.open(request.folder) for name, graph in variant.graphs.items()}
    return CpuBackend(graphs, request.threads, bulk=request.bulk)
