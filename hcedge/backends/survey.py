"""What this machine can run."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

from hcedge.backends.devices import VARIANTS, Request, cuda_provider, parse_device
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError, MissingExtraError, UnavailableError, install_command
from hcedge.host.machine import cpu_name, usable_cores


@dataclass(frozen=True)
class Support:
    """Whether something can run here, with what it would run on or what is missing."""

    ready: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ready' if self.ready else 'no'}: {self.detail}"


def survey() -> Iterator[tuple[str, Support]]:
    """For each device and for the workstation commands: what is there, or what to install."""
    for name, describe in (("tensorrt", _tensorrt), ("cuda", _cuda), ("cpu", _cpu), ("train, export", _export)):
        try:
            yield name, Support(True, describe())
        except (DeviceError, MissingExtraError) as error:
            yield name, Support(False, str(error))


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


def runnable(request: Request, device: str) -> Iterator[tuple[str, Variant]]:
    """Each device that is present, with each variant that is made for it."""
    chosen = parse_device(device)[0]
    states = {kind: state for kind, state in survey() if kind in VARIANTS and chosen in ("auto", kind)}
    found = False
    for kind in (kind for kind, state in states.items() if state.ready):
        with suppress(UnavailableError):
            variants = request.variants(kind)
            made_for = [variant for variant in variants if (variant.target == "cpu") == (kind == "cpu")]
            for variant in made_for or variants:
                found = True
                yield kind if chosen == "auto" else device, variant
    if not found:
        details = (f"{kind}: {state}" for kind, state in states.items())
        raise UnavailableError("\n  ".join([f"no device here can run such a variant of {request.folder}.", *details]))
