"""Opening a variant with TensorRT."""

from functools import partial

from hcedge.backends.gpu.backend import GpuBackend, with_fitting_batch
from hcedge.backends.gpu.driver import Gpu
from hcedge.backends.request import Request
from hcedge.backends.trt.engines import variant_engines
from hcedge.backends.trt.library import Library, installed_module, load_library, require_driver
from hcedge.backends.trt.program import TensorRtProgram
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
    """Build the engines that the cache lacks, and check them on the GPU."""
    gpu, library = require_tensorrt(index)
    variant.verify(request.folder)

    def open_at(max_batch: int) -> GpuBackend:
        engines = variant_engines(request, variant, library, gpu, max_batch)
        programs = {name: partial(TensorRtProgram, engine) for name, engine in engines.items()}
        gpu.open()
        try:
            with gpu.current():
                for engine in engines.values():
                    engine.plan()  # Every build comes first, while no engine takes up memory.
            return GpuBackend(request, variant, gpu, library.name, programs, engine.max_batch)
        finally:
            gpu.release()

    return with_fitting_batch(request, gpu, open_at)
