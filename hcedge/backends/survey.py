"""What this machine can run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from hcedge.backends.devices import VARIANTS, Request, choose, cuda_module, parse_device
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
    """For each device and for the workstation commands, say what is there or what to install."""
    checks: dict[str, Callable[[], str]] = {kind: partial(_describe, kind, 0) for kind in VARIANTS}
    for name, describe in (checks | {"train, export": _export}).items():
        try:
            yield name, Support(True, describe())
        except (DeviceError, MissingExtraError) as error:
            yield name, Support(False, str(error))


def best_device(device: str = "auto") -> tuple[str, list[str]]:
    """Return the kind of device that a classifier would take here, and why it would pass over each one before it."""
    choice = choose(device, _describe)
    return choice.kind, choice.reasons


def _describe(kind: str, index: int) -> str:
    """Say what a kind of device would run on, or raise what opening it would raise."""
    if kind == "tensorrt":
        from hcedge.backends.trt.opening import require_tensorrt

        gpu, library = require_tensorrt(index)
        return f"{gpu.name}, {library.name}"
    if kind == "cuda":
        cuda = cuda_module()
        return f"{cuda.require_cuda(index).name}, {cuda.PROVIDER}"
    from hcedge.backends import ort

    return f"{cpu_name()}, {usable_cores()} threads, {ort.ENGINE}"


def _export() -> str:
    if absent := [name for name in ("torch", "open_clip", "onnx_ir", "onnxruntime") if not find_spec(name)]:
        raise MissingExtraError(f"{absent[0]} is not installed: {install_command('export,cpu')}")
    return "PyTorch and open_clip"


def runnable(request: Request, device: str) -> Iterator[tuple[str, Variant]]:
    """Yield each device that is present, with each variant that is made for it."""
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
