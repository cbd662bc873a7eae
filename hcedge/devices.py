"""Choosing a device and a variant."""

from importlib.util import find_spec
from pathlib import Path

from hcedge.backends import Backend
from hcedge.bundle import Bundle, Variant
from hcedge.errors import BundleError, DeviceError, install_command
from hcedge.machine import cpu_name, usable_cores


def open_backend(
    folder: Path, bundle: Bundle, device: str, precision: str, threads: int | None
) -> tuple[Variant, Backend]:
    if device not in ("auto", "cpu"):
        raise DeviceError(f"unknown device {device!r}: use auto or cpu")
    from hcedge.backends.ort import CpuBackend

    variants = {variant.name: variant for variant in bundle.variants}
    for name in ("cpu-int8", "cpu-fp32") if precision == "auto" else (f"cpu-{precision}",):
        if name in variants:
            return variants[name], CpuBackend(variants[name].verify(folder), threads)
    raise BundleError(f"{folder} has no {name} variant, only {', '.join(variants)}")


def survey() -> dict[str, str]:
    """For each device and for the workstation commands: what is there, or what to install."""
    export = all(find_spec(name) for name in ("torch", "open_clip", "onnx_ir"))
    return {
        "cpu": f"ready: {cpu_name()}, {usable_cores()} threads"
        if find_spec("onnxruntime")
        else f"not installed: {install_command('cpu')}",
        "train, export": "ready" if export else f"not installed: {install_command('export,cpu')}",
    }
