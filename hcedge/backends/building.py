"""Building a bundle's TensorRT engines ahead of their first use."""

import os
from dataclasses import dataclass
from pathlib import Path

from hcedge.backends import EngineOptions
from hcedge.backends.devices import Request, parse_device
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
    from hcedge.backends.trt.library import load_library
    from hcedge.backends.trt.opening import open_engines, require_tensorrt

    kind, index = parse_device(device)
    if kind not in ("auto", "tensorrt"):
        raise DeviceError(f"only TensorRT has engines to build: {device} runs a bundle as it is")
    request = Request(Path(bundle), Bundle.read(bundle), precision, engine_options=options or EngineOptions())
    variants = request.variants("tensorrt")
    try:
        gpu, library = require_tensorrt(index)
    except UnavailableError as error:
        gpu, library = None, load_library()
        if not library.portable:
            raise
        log.warning("The engines cannot be checked here, so their first use will do it: %s", error)
    built = []
    for variant in variants:
        if gpu:
            backend, engines = open_engines(request, variant, gpu, library)
            backend.close()
        else:
            variant.verify(request.folder)
            engines = variant_engines(request, variant, library, None, request.engine_options.max_batch)
            for engine in engines.values():
                engine.plan()
        built += [BuiltEngine(variant.name, name, engine.path, engine.verified) for name, engine in engines.items()]
    return built
