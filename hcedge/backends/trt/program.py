"""One engine on the GPU, with an execution context and a CUDA graph for each shape."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hcedge.backends.gpu.driver import Gpu
from hcedge.backends.gpu.runner import Launch, Program, Shapes
from hcedge.backends.trt.engines import Engine
from hcedge.errors import DeviceError, OutOfMemoryError
from hcedge.host.files import write_whole
from hcedge.host.progress import log


class KernelCache:
    """The kernels that TensorRT-RTX compiles at run time, saved beside their engine so that it compiles them once."""

    def __init__(self, path: Path) -> None:
        self._path, self._saved = path, b""
        self._cache: Any = None

    def attach(self, config: Any) -> bool:
        """TensorRT-RTX rejects saved kernels from another GPU, driver or version, and then compiles them again."""
        self._cache = config.create_runtime_cache()
        if self._cache is None:
            return False
        with suppress(OSError):
            self._saved = self._path.read_bytes()
            self._cache.deserialize(self._saved)
        return bool(config.set_runtime_cache(self._cache))

    def save(self) -> None:
        if self._cache is not None and (kernels := self._cache.serialize()) is not None:
            with suppress(OSError):  # A read-only cache still serves.
                if (data := bytes(memoryview(kernels))) != self._saved:
                    write_whole(self._path, data)
        self._saved = b""

    def close(self) -> None:
        self._cache = None


class TensorRtProgram(Program):
    """The contexts share one stream and never overlap, so they can share their scratch memory too."""

    needs_own_thread = False

    def __init__(self, engine: Engine, kernels: KernelCache, gpu: Gpu, stream: Any) -> None:
        self._gpu, self._stream, self._kernels = gpu, stream, kernels
        self._library, self._name, self._profiles = engine.library, engine.graph.path.stem, engine.profiles
        self._contexts: list[Any] = []
        self._engine: Any = None
        self._settings: Any = None
        self._runtime = self._library.create("Runtime")
        try:
            self._engine = _deserialise(self._runtime, engine)
            self._scratch_size = self._engine.device_memory_size_v2
            self._scratch = gpu.device_memory(self._scratch_size)
            self._configure()
        except BaseException:
            self.close()
            raise

    def prepare(self, shapes: Shapes, addresses: Mapping[str, int]) -> Launch:
        checked, stream, index = self._library.checked, int(self._stream), len(self._contexts)
        self._contexts.append(checked(self._engine.create_execution_context(self._settings), "create a context"))
        inputs = list(self._profiles[0])
        if profile := sum(shapes[inputs[0]][0] > profile[inputs[0]][-1][0] for profile in self._profiles):
            checked(self._contexts[index].set_optimization_profile_async(profile, stream), "choose a profile")
        self._contexts[index].set_device_memory(self._scratch, self._scratch_size)
        for name in inputs:
            checked(self._contexts[index].set_input_shape(name, shapes[name]), f"give {name} the shape {shapes[name]}")
        for name, address in addresses.items():
            checked(self._contexts[index].set_tensor_address(name, address), f"bind {name}")

        def enqueue() -> None:
            checked(self._contexts[index].execute_async_v3(stream), f"run the {self._name} engine")

        enqueue()  # TensorRT finishes its set-up on the first run, which cannot be captured.
        self._gpu.wait(self._stream)
        try:
            return self._gpu.capture(enqueue, self._stream)
        except DeviceError as error:
            log.warning("The %s engine runs without a CUDA graph, which adds latency: %s", self._name, error)
            return enqueue

    def close(self) -> None:
        """TensorRT frees an object with its last reference, and each must go before the one that made it."""
        self._contexts.clear()
        self._settings = None
        self._kernels.close()
        self._engine = None
        self._runtime = None

    def _configure(self) -> None:
        """Choose what every context is created with.

        By default TensorRT-RTX runs a new shape on a slow kernel while it compiles the right one, and a CUDA graph
        would keep the slow one for good. So it is told to compile first.
        """
        trt, checked = self._library.trt, self._library.checked
        self._settings = own_memory = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._library.portable:
            self._settings = checked(self._engine.create_runtime_config(), "create a runtime configuration")
            self._settings.set_execution_context_allocation_strategy(own_memory)
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._settings.dynamic_shapes_kernel_specialization_strategy = eager
            checked(self._kernels.attach(self._settings), "create a runtime cache")


def _deserialise(runtime: Any, engine: Engine) -> Any:
    """Load the cached plan. If TensorRT refuses it, build the engine again and load that."""
    plan = engine.plan()
    try:
        return engine.library.checked(runtime.deserialize_cuda_engine(plan), f"load {engine.path}")
    except DeviceError as error:
        if isinstance(error, OutOfMemoryError):
            raise
    return engine.library.checked(runtime.deserialize_cuda_engine(engine.plan(unusable=plan)), f"load {engine.path}")
