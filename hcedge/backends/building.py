"""Building a bundle's TensorRT engines ahead of their first use."""

import os
from contextlib import closing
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
    from hcedge.backends.trt.opening import open_tensorrt, require_tensorrt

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
        max_batch = request.engine_options.max_batch
        if gpu:
            with closing(open_tensorrt(request, variant, index)) as backend:
                max_batch = backend.max_batch
        else:
            variant.verify(request.folder)
        for name, engine in variant_engines(request, variant, library, gpu, max_batch).items():
            engine.plan()
            built.append(BuiltEngine(variant.name, name, engine.path, verified=gpu is not None))
    return built
