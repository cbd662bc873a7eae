"""One engine on the GPU, with an execution context and a CUDA graph for each shape."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hcedge.backends.batching import bucketed_shapes
from hcedge.backends.gpu.driver import Gpu
from hcedge.backends.gpu.runner import Launch, Program, Shapes
from hcedge.backends.trt.engines import Engine
from hcedge.errors import DeviceError, OutOfMemoryError
from hcedge.host.files import write_whole
from hcedge.host.progress import log


class TensorRtProgram(Program):
    """The contexts share one stream and never overlap, so they can share their scratch memory too."""

    needs_own_thread = False

    def __init__(self, engine: Engine, gpu: Gpu, stream: Any) -> None:
        self._gpu, self._stream = gpu, stream
        self._library, self._name, self._profiles = engine.library, engine.graph.source.stem, engine.profiles
        self._shape_count = len(bucketed_shapes(engine.graph.signature, engine.max_batch))
        self._kernel_file = engine.path.with_suffix(".kernels")
        self._contexts: list[Any] = []
        self._kernels: Any = None
        self._settings: Any = None
        self._runtime = self._library.create("Runtime")
        self._engine = _deserialise(self._runtime, engine)
        try:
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
            with self._library.raising("choose a profile"):
                self._contexts[index].set_optimization_profile_async(profile, stream)
        self._contexts[index].set_device_memory(self._scratch, self._scratch_size)
        for name in inputs:
            checked(self._contexts[index].set_input_shape(name, shapes[name]), f"give {name} the shape {shapes[name]}")
        for name, address in addresses.items():
            checked(self._contexts[index].set_tensor_address(name, address), f"bind {name}")

        def enqueue() -> None:
            checked(self._contexts[index].execute_async_v3(stream), f"run the {self._name} engine")

        enqueue()  # TensorRT finishes its set-up on the first run, which cannot be captured.
        self._gpu.wait(self._stream)
        if self._kernels is not None and len(self._contexts) == self._shape_count:
            self._save_kernels()
        try:
            return self._gpu.capture(enqueue, self._stream)
        except DeviceError as error:
            log.warning("The %s engine runs without a CUDA graph, which adds latency: %s", self._name, error)
            return enqueue

    def close(self) -> None:
        """TensorRT frees an object with its last reference, and each must go before the one that made it."""
        self._contexts.clear()
        self._settings = None
        self._kernels = None
        self._engine = None
        self._runtime = None

    def _configure(self) -> None:
        """Choose what every context is created with.

        By default TensorRT-RTX runs a new shape on a slow kernel while it compiles the right one, and a CUDA graph
        would keep the slow one for good. So it is told to compile first. The kernels are saved beside the engine. It
        rejects those from another GPU, driver or version, and then compiles them again.
        """
        trt, checked = self._library.trt, self._library.checked
        self._settings = own_memory = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._library.portable:
            self._settings = checked(self._engine.create_runtime_config(), "create a runtime configuration")
            self._settings.set_execution_context_allocation_strategy(own_memory)
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._settings.dynamic_shapes_kernel_specialization_strategy = eager
            self._kernels = checked(self._settings.create_runtime_cache(), "create a runtime cache")
            with suppress(OSError):
                self._kernels.deserialize(self._kernel_file.read_bytes())
            checked(self._settings.set_runtime_cache(self._kernels), "use a runtime cache")

    def _save_kernels(self) -> None:
        if (kernels := self._kernels.serialize()) is not None:
            with suppress(OSError):  # A read-only cache still serves.
                write_whole(self._kernel_file, bytes(memoryview(kernels)))


def _deserialise(runtime: Any, engine: Engine) -> Any:
    """Load the cached plan. If TensorRT refuses it, build the engine again and load that."""
    plan = engine.plan()
    try:
        return engine.library.checked(runtime.deserialize_cuda_engine(plan), f"load {engine.path}")
    except DeviceError as error:
        if isinstance(error, OutOfMemoryError):
            raise
    return engine.library.checked(runtime.deserialize_cuda_engine(engine.plan(unusable=plan)), f"load {engine.path}")
