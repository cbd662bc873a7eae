"""Building a bundle's TensorRT engines ahead of their first use."""

import os
from dataclasses import dataclass
from pathlib import Path

from hcedge.backends import EngineOptions
from hcedge.backends.devices import Request, open_tensorrt, parse_device
from hcedge.bundle.index import Bundle
from hcedge.errors import DeviceError, UnavailableError
from hcedge.host.progress import log


@dataclass(frozen=True)
class BuiltEngine:
    variant: str
    graph: str
    path: Path
    verified: bool
    """Whether it has run on a GPU and matched the bundle's probes."""


def build(
    bundle: str | os.PathLike[str],
    device: str = "tensorrt",
    precision: str = "auto",
    options: EngineOptions | None = None,
) -> list[BuiltEngine]:
    """Build what the cache lacks for every NVIDIA variant, or for one precision, and check it if there is a GPU."""
    from hcedge.backends.trt.engines import variant_engines
    from hcedge.backends.trt.gpu import Gpu
    from hcedge.backends.trt.library import load_library

    kind, index = parse_device(device)
    if kind not in ("auto", "tensorrt"):
        raise DeviceError(f"only TensorRT has engines to build: {device} runs a bundle as it is")
    request = Request(Path(bundle), Bundle.read(bundle), precision, engine_options=options or EngineOptions())
    variants, library = request.variants("tensorrt"), load_library()
    gpu = None
    try:
        gpu = Gpu(index)
        gpu.close()
    except UnavailableError as error:
        if not library.portable:
            raise
        log.warning("The engines cannot be checked here, so their first use will do it: %s", error)
    built = []
    for variant in variants:
        engines = variant_engines(request.folder, variant, library, gpu.name if gpu else "", request.engine_options)
        if gpu:
            open_tensorrt(request, variant, index).close()
        else:
            variant.verify(request.folder)
            for engine in engines.values():
                engine.plan()
        built += [BuiltEngine(variant.name, name, engine.path, engine.verified) for name, engine in engines.items()]
    return built
