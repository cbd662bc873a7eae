"""What this machine can run."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from hcedge.backends.devices import choose, load_device, parse_device
from hcedge.backends.request import CPU_KINDS, VARIANTS, Request
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError, MissingExtraError, UnavailableError, install_command


@dataclass(frozen=True)
class Support:
    """Whether something can run here, with what it would run on or what is missing."""

    ready: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ready' if self.ready else 'no'}: {self.detail}"


def survey() -> Iterator[tuple[str, Support]]:
    """For each device and for the workstation commands, say what is there or what to install."""
    for kind in VARIANTS:
        try:
            yield kind, Support(True, load_device(kind).describe(0))
        except (DeviceError, MissingExtraError) as error:
            yield kind, Support(False, str(error))
    absent = [name for name in ("torch", "open_clip", "onnx_ir", "onnxruntime") if not find_spec(name)]
    detail = f"{absent[0]} is not installed: {install_command('export,cpu')}" if absent else "PyTorch and open_clip"
    yield "train, export", Support(not absent, detail)


def best_device(device: str = "auto") -> tuple[str, str]:
    """Return the first kind of GPU that is present here, or "cpu" for either of its engines, and its description."""
    kind, description, _ = choose(device, lambda kind, index: load_device(kind).describe(index))
    return "cpu" if kind in CPU_KINDS else kind, description


def runnable(request: Request, device: str) -> Iterator[tuple[str, Variant]]:
    """Yield each device that is present, with each variant that is made for it."""
    chosen, index = parse_device(device)
    reasons, kinds = [], list(VARIANTS) if chosen == "auto" else [chosen]
    for kind in kinds:
        try:
            variants = request.variants(kind)
            load_device(kind).describe(index)
        except (DeviceError, MissingExtraError) as error:
            reasons.append(f"Not {kind}: {error}")
        else:
            made_for = [variant for variant in variants if (variant.target == "cpu") == (kind in CPU_KINDS)]
            yield from ((kind if chosen == "auto" else device, variant) for variant in made_for or variants)
    if len(reasons) == len(kinds):
        raise UnavailableError("\n  ".join([f"no device here can run such a variant of {request.folder}.", *reasons]))
