"""What a caller asks to open."""

from dataclasses import dataclass
from pathlib import Path

from hcedge.backends import EngineOptions
from hcedge.bundle.index import Bundle, Variant
from hcedge.errors import UnavailableError

# The variants that each device can run, with the best first. On a GPU, INT8 gains little at batch 1.
VARIANTS = {
    "tensorrt": ("nvidia-fp16", "nvidia-int8", "nvidia-fp32"),
    "cuda": ("nvidia-fp16", "nvidia-fp32", "cpu-fp32", "nvidia-int8"),
    "openvino": ("cpu-int8",),
    "cpu": ("cpu-int8", "cpu-fp32", "nvidia-fp32", "nvidia-fp16", "nvidia-int8"),
}
CPU_KINDS = ("openvino", "cpu")


@dataclass(frozen=True)
class Request:
    """A bundle, and the options that decide which of its variants runs and how."""

    folder: Path
    bundle: Bundle
    precision: str = "auto"
    target: str = "auto"
    threads: int | None = None
    engine_options: EngineOptions = EngineOptions()  # noqa: RUF009
    bulk: bool = False

    def variants(self, kind: str) -> list[Variant]:
        """Return the variants that fit the request and run on this kind of device, with the best first."""
        fitting = {
            variant.name: variant
            for variant in self.bundle.variants
            if self.precision in ("auto", variant.precision) and self.target in ("auto", variant.target)
        }
        if not (runnable := [fitting[name] for name in VARIANTS[kind] if name in fitting]):
            wanted = "".join(f"{word} " for word in (self.target, self.precision) if word != "auto")
            held = ", ".join(variant.name for variant in self.bundle.variants)
            raise UnavailableError(f"{self.folder} has no {wanted}variant for {kind}, only {held}")
        if kind == "openvino" and not runnable[0].openvino_parity:
            raise UnavailableError(f"{self.folder} has no form for OpenVINO: export it with the openvino extra")
        return runnable
