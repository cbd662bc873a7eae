"""Running one engine on its own stream."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hcedge.backends import Batch
from hcedge.backends.trt.engines import Engine
from hcedge.backends.trt.gpu import Gpu
from hcedge.backends.trt.library import Shape
from hcedge.errors import DeviceError, OutOfMemoryError
from hcedge.host.progress import log


@dataclass(frozen=True)
class _Buffer:
    """A tensor's pinned and device memory, allocated once for its largest shape."""

    pinned: NDArray[Any]
    address: int

    def view(self, shape: Shape) -> NDArray[Any]:
        return self.pinned[: math.prod(shape)].reshape(shape)


class Runner:
    """Not thread-safe, and to be called with the GPU current.

    A CUDA graph freezes shapes and addresses, so each batch is padded to one of a few shapes, and each shape has its
    own context and graph. They share one stream, never overlap, and so can share the buffers and scratch memory.
    """

    def __init__(self, gpu: Gpu, runtime: Any, engine: Engine) -> None:
        self._gpu, self._library, self._name = gpu, engine.library, engine.graph.stem
        self._engine = _deserialise(runtime, engine)
        self._contexts: list[Any] = []
        self._launchers: dict[tuple[Shape, ...], tuple[Callable[[], None], dict[str, Shape]]] = {}
        self._stream = gpu.stream()
        self._scratch_size = self._engine.device_memory_size_v2
        self._scratch = gpu.device_memory(self._scratch_size)
        self._signature = engine.signature
        self._buffers = {
            name: self._allocate(tensor.dtype, engine.shapes(tensor)[-1])
            for name, tensor in (engine.signature.inputs | engine.signature.outputs).items()
        }

    def submit(self, batch: Batch) -> dict[str, Shape]:
        """Start on a batch of bucketed shape, and return the outputs' shapes for `collect`."""
        for name, array in batch.items():
            self._buffers[name].view(array.shape)[:] = array
        key = tuple(array.shape for array in batch.values())
        if key not in self._launchers:
            shapes = dict(zip(batch, key, strict=True))
            outputs = self._signature.output_shapes(shapes)
            self._launchers[key] = self._prepare(shapes, outputs), outputs
        launch, outputs = self._launchers[key]
        launch()
        return outputs

    def collect(self, shapes: Mapping[str, Shape]) -> Batch:
        self.wait()
        return {name: self._buffers[name].view(shape).copy() for name, shape in shapes.items()}

    def wait(self) -> None:
        self._gpu.wait(self._stream)

    def close(self) -> None:
        """TensorRT frees an object with its last reference, and contexts must go before their engine."""
        self._launchers.clear()
        self._contexts.clear()
        self._engine = None

    def _allocate(self, dtype: str, shape: Shape) -> _Buffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return _Buffer(self._gpu.pinned_memory(size).view(dtype), self._gpu.device_memory(size))

    def _prepare(self, shapes: Mapping[str, Shape], outputs: Mapping[str, Shape]) -> Callable[[], None]:
        checked, gpu, stream = self._library.checked, self._gpu, self._stream
        strategy = self._library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        index = len(self._contexts)
        self._contexts.append(checked(self._engine.create_execution_context(strategy), "create a context"))
        self._contexts[index].set_device_memory(self._scratch, self._scratch_size)
        for name, shape in shapes.items():
            checked(self._contexts[index].set_input_shape(name, shape), f"give {name} the shape {shape}")
        for name, buffer in self._buffers.items():
            checked(self._contexts[index].set_tensor_address(name, buffer.address), f"bind {name}")

        def enqueue() -> None:
            for name, shape in shapes.items():
                gpu.upload(self._buffers[name].address, self._buffers[name].view(shape), stream)
            checked(self._contexts[index].execute_async_v3(int(stream)), f"run the {self._name} engine")
            for name, shape in outputs.items():
                gpu.download(self._buffers[name].view(shape), self._buffers[name].address, stream)

        enqueue()  # TensorRT finishes its set-up on the first run, which cannot be captured
        self.wait()
        try:
            return gpu.capture(enqueue, stream)
        except DeviceError as error:
            log.warning("The %s engine runs without a CUDA graph, which adds latency: %s", self._name, error)
            return enqueue


def _deserialise(runtime: Any, engine: Engine) -> Any:
    plan = engine.plan()
    try:
        return engine.library.checked(runtime.deserialize_cuda_engine(plan), f"load {engine.path}")
    except DeviceError as error:
        if isinstance(error, OutOfMemoryError):
            raise
    return engine.library.checked(runtime.deserialize_cuda_engine(engine.plan(unusable=plan)), f"load {engine.path}")
