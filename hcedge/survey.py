"""What this machine can run."""

from collections.abc import Iterator
from importlib.util import find_spec

from hcedge.devices import cuda_provider
from hcedge.errors import DeviceError, MissingExtraError, UnavailableError, install_command
from hcedge.machine import cpu_name, usable_cores


def survey() -> Iterator[tuple[str, str]]:
    """For each device and for the workstation commands: what is there, or what to install."""
    for name, describe in (("tensorrt", _tensorrt), ("cuda", _cuda), ("cpu", _cpu), ("train, export", _export)):
        try:
            yield name, f"ready: {describe()}"
        except (DeviceError, MissingExtraError) as error:
            yield name, f"no: {error}"


def _tensorrt() -> str:
    from hcedge.backends.trt.gpu import Gpu
    from hcedge.backends.trt.library import load_library

    library = load_library()
    try:
        gpu = Gpu(0)
    except UnavailableError as error:
        raise UnavailableError(
            f"{library.name} {'can only build' if library.portable else 'is idle'}: {error}"
        ) from error
    gpu.close()
    return f"{gpu.name}, {library.name}"


def _cuda() -> str:
    return f"{cuda_provider(0).ENGINE} with its CUDA provider"


def _cpu() -> str:
    from hcedge.backends import ort

    return f"{cpu_name()}, {usable_cores()} threads, {ort.ENGINE}"


def _export() -> str:
    if absent := [name for name in ("torch", "open_clip", "onnx_ir", "onnxruntime") if not find_spec(name)]:
        raise MissingExtraError(f"{absent[0]} is not installed: {install_command('export,cpu')}")
    return "PyTorch and open_clip"
