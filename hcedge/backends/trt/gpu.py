"""One GPU through the CUDA driver API, with every return code checked."""

import ctypes
import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hcedge.errors import DeviceError, OutOfMemoryError, UnavailableError, install_command

OUT_OF_MEMORY = "The GPU is out of memory: lower --max-batch, or for a build --workspace"


class Gpu:
    """The device's primary context, which TensorRT and any other library in the process share.

    It owns all that is made through it, until `close`. Everything but `close` must run inside `current`.
    """

    def __init__(self, index: int) -> None:
        try:
            self._driver: Any = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            raise UnavailableError(f"the CUDA bindings are not installed: {install_command('tensorrt')}") from error
        try:
            self._call("cuInit", 0)
        except (RuntimeError, DeviceError) as error:  # the bindings raise if the driver's library is absent
            raise UnavailableError(f"no working NVIDIA driver and GPU: {error}") from error
        if index >= (count := self._call("cuDeviceGetCount")):
            raise UnavailableError(f"there is no GPU {index}: CUDA sees {count}")
        self._device = self._call("cuDeviceGet", index)
        attributes = self._driver.CUdevice_attribute
        major = self._call(
            "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._device
        )
        minor = self._call(
            "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._device
        )
        name = self._call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode().strip()
        self.name = f"{name} (sm_{major}{minor})"
        self._owned = ExitStack()
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """A context is current per thread, and the caller's own is put back afterwards."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def close(self) -> None:
        try:
            with self.current():
                self._owned.close()
        finally:
            self._call("cuDevicePrimaryCtxRelease", self._device)

    def device_memory(self, size: int) -> int:
        """An address, aligned to 256 bytes as TensorRT requires."""
        return int(self._own(self._call("cuMemAlloc", max(size, 1)), "cuMemFree"))

    def pinned_memory(self, size: int) -> NDArray[np.uint8]:
        """Host bytes that the GPU can copy without the CPU's help."""
        address = self._own(self._call("cuMemHostAlloc", size, 0), "cuMemFreeHost")
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def stream(self) -> Any:
        flags = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return self._own(self._call("cuStreamCreate", flags), "cuStreamDestroy")

    def upload(self, address: int, pinned: NDArray[Any], stream: Any) -> None:
        self._call("cuMemcpyHtoDAsync", address, pinned.ctypes.data, pinned.nbytes, stream)

    def download(self, pinned: NDArray[Any], address: int, stream: Any) -> None:
        self._call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, pinned.nbytes, stream)

    def wait(self, stream: Any) -> None:
        self._call("cuStreamSynchronize", stream)

    def capture(self, enqueue: Callable[[], None], stream: Any) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream as a CUDA graph. Calling the result launches it all at once."""
        # Thread-local, so that other threads may go on using CUDA meanwhile.
        self._call("cuStreamBeginCapture", stream, self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        with ExitStack() as recorded:
            try:
                enqueue()
            finally:
                graph = self._call("cuStreamEndCapture", stream)
                recorded.callback(self._call, "cuGraphDestroy", graph)
            executable = self._own(self._call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
        return lambda: self._call("cuGraphLaunch", executable, stream)

    def _own(self, handle: Any, destructor: str) -> Any:
        self._owned.callback(self._call, destructor, handle)
        return handle

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"{function} failed. {OUT_OF_MEMORY}")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise DeviceError(f"{function} failed with {status.name}")
        return results[0] if results else None
