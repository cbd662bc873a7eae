"""Opening a variant with TensorRT."""

from functools import partial

from hcedge.backends.gpu.backend import GpuBackend, with_fitting_batch
from hcedge.backends.gpu.driver import Gpu
from hcedge.backends.probes import WrongAnswersError
from hcedge.backends.request import Request
from hcedge.backends.trt.engines import Engine, variant_engines
from hcedge.backends.trt.library import Library, installed_module, load_library, require_driver
from hcedge.backends.trt.program import KernelCache, TensorRtProgram
from hcedge.bundle.index import Variant


def require_tensorrt(index: int) -> tuple[Gpu, Library]:
    """Return the GPU and the library, once it is sure that the one can use the other."""
    module = installed_module()
    gpu = Gpu(index)  # This comes before TensorRT itself, which takes long to load.
    require_driver(module, gpu)
    library = load_library()
    library.require_support(gpu)
    return gpu, library


def open_tensorrt(request: Request, variant: Variant, index: int) -> GpuBackend:
    return open_engines(request, variant, *require_tensorrt(index))[0]


def open_engines(
    request: Request, variant: Variant, gpu: Gpu, library: Library
) -> tuple[GpuBackend, dict[str, Engine]]:
    """Build what the cache lacks, and return the checked backend with the engines that it runs."""
    variant.verify(request.folder)
    if library.runs_portable_engines(gpu):
        engines = variant_engines(request, variant, library, None, request.engine_options.max_batch)
        if all(engine.is_cached for engine in engines.values()):  # They were built ahead, on a machine with no GPU.
            return _open(request, variant, gpu, engines), engines
    engines = {}

    def open_at(max_batch: int) -> GpuBackend:
        engines.update(variant_engines(request, variant, library, gpu, max_batch))
        return _open(request, variant, gpu, engines)

    return with_fitting_batch(request, gpu, open_at), engines


def _open(request: Request, variant: Variant, gpu: Gpu, engines: dict[str, Engine]) -> GpuBackend:
    first = next(iter(engines.values()))
    caches = {name: KernelCache(engine.path.with_suffix(".kernels")) for name, engine in engines.items()}
    programs = {name: partial(TensorRtProgram, engine, caches[name]) for name, engine in engines.items()}
    gpu.open()
    try:
        with gpu.current():
            for engine in engines.values():
                engine.plan()  # Every build comes first, while no engine takes up memory.
        backend = GpuBackend(request, variant, gpu, first.library.name, programs, first.max_batch)
    except WrongAnswersError:
        for engine in engines.values():
            engine.mark(verified=False)
        raise
    finally:
        gpu.release()
    for name, engine in engines.items():
        engine.mark(verified=True)
        caches[name].save()
    return backend
