"""Running one engine on its own stream."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Floats
from hcedge.backends.trt.engines import Engine
from hcedge.backends.trt.gpu import OUT_OF_MEMORY, Gpu
from hcedge.backends.trt.library import Shape
from hcedge.errors import DeviceError
from hcedge.host.progress import log

_TYPES = {"pixels": np.uint8, "token_ids": np.int32, "lengths": np.int32}  # the rest are FP32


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

    def __init__(self, gpu: Gpu, runtime: Any, engine: Engine, output: str) -> None:
        self._gpu, self._library, self._output = gpu, engine.library, output
        self._name = engine.graph.stem
        self._engine = _deserialise(runtime, engine)
        self._contexts: list[Any] = []
        self._launchers: dict[tuple[Shape, ...], Callable[[], None]] = {}
        self._largest = {name: shapes[-1] for name, shapes in engine.profile.items()}
        self.max_batch = next(iter(self._largest.values()))[0]
        self._width = tuple(self._engine.get_tensor_shape(output))[1]
        self._stream = gpu.stream()
        self._scratch_size = self._engine.device_memory_size_v2
        self._scratch = gpu.device_memory(self._scratch_size)
        shapes = self._largest | {output: (self.max_batch, self._width)}
        self._buffers = {name: self._allocate(name, shape) for name, shape in shapes.items()}

    def submit(self, inputs: Mapping[str, NDArray[Any]]) -> int:
        """Start on up to `max_batch` rows, and give their number for `collect`."""
        rows = len(next(iter(inputs.values())))
        batch = min(1 << (rows - 1).bit_length(), self.max_batch)
        shapes = {name: (batch, *array.shape[1:]) for name, array in inputs.items()}
        for name, array in inputs.items():
            padded = self._buffers[name].view(shapes[name])
            padded[:rows], padded[rows:] = array, array[0]  # the filler must be valid input too
        key = tuple(shapes.values())
        if key not in self._launchers:
            self._launchers[key] = self._prepare(shapes, batch)
        self._launchers[key]()
        return rows

    def collect(self, rows: int) -> Floats:
        self.wait()
        return self._buffers[self._output].view((rows, self._width)).copy()

    def wait(self) -> None:
        self._gpu.wait(self._stream)

    def close(self) -> None:
        """TensorRT frees an object with its last reference, and contexts must go before their engine."""
        self._launchers.clear()
        self._contexts.clear()
        self._engine = None

    def _allocate(self, name: str, shape: Shape) -> _Buffer:
        dtype = np.dtype(_TYPES.get(name, np.float32))
        size = math.prod(shape) * dtype.itemsize
        return _Buffer(self._gpu.pinned_memory(size).view(dtype), self._gpu.device_memory(size))

    def _prepare(self, shapes: Mapping[str, Shape], batch: int) -> Callable[[], None]:
        checked, gpu, stream = self._library.checked, self._gpu, self._stream
        strategy = self._library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        index = len(self._contexts)
        self._contexts.append(checked(self._engine.create_execution_context(strategy), "create a context"))
        self._contexts[index].set_device_memory(self._scratch, self._scratch_size)
        for name, shape in shapes.items():
            checked(self._contexts[index].set_input_shape(name, shape), f"give {name} the shape {shape}")
        for name, buffer in self._buffers.items():
            checked(self._contexts[index].set_tensor_address(name, buffer.address), f"bind {name}")
        output = self._buffers[self._output]

        def enqueue() -> None:
            for name, shape in shapes.items():
                gpu.upload(self._buffers[name].address, self._buffers[name].view(shape), stream)
            checked(self._contexts[index].execute_async_v3(int(stream)), f"run the {self._name} engine")
            gpu.download(output.view((batch, self._width)), output.address, stream)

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
        if OUT_OF_MEMORY in str(error):
            raise
    return engine.library.checked(runtime.deserialize_cuda_engine(engine.plan(unusable=plan)), f"load {engine.path}")
