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
SMALL_BATCH = 8
"""The largest batch on a GPU with little memory, and the end of the range that kernels are tuned for latency in."""

_LARGE_BATCH = 128
_BYTES_PER_ROW = 115_000_000  # A 16 GB card reports a little over 15 GB, and gets the large batch.
_SHARED_BYTES_PER_ROW = 600_000_000  # A Jetson's memory also holds the system and the application.
_ABSENT = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
_FIRST_DRIVERS = {12: 525, 13: 580}  # By major version of CUDA.


class UnusableGpuError(UnavailableError):
    """The software for a GPU is installed but cannot use it. `auto` goes on to the next device, with a warning."""


class Gpu:
    """A GPU that is present. Creating one only asks the driver about it, and takes none of its memory.

    `open` retains the device's primary context, which TensorRT, ONNX Runtime and PyTorch share. The methods that follow
    `current` must be called inside it, and `close` frees all that they made.
    """

    def __init__(self, index: int) -> None:
        self._driver, self.index = _started_driver(), index
        if index >= (count := self._call("cuDeviceGetCount")):
            raise UnavailableError(f"there is no GPU {index}: CUDA sees {count}")
        self._device = self._call("cuDeviceGet", index)
        self.capability = f"{self._attribute('COMPUTE_CAPABILITY_MAJOR')}{self._attribute('COMPUTE_CAPABILITY_MINOR')}"
        name = self._call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode().strip()
        self.name = f"{name} (sm_{self.capability})"
        self._owned = ExitStack()
        self._context: Any = None

    @property
    def max_batch(self) -> int:
        """The largest batch that suits the GPU. It follows total memory, so that every start finds the same engines."""
        per_row = _SHARED_BYTES_PER_ROW if self._attribute("INTEGRATED") else _BYTES_PER_ROW
        rows = min(max(int(self._call("cuDeviceTotalMem", self._device)) // per_row, SMALL_BATCH), _LARGE_BATCH)
        return 1 << (rows.bit_length() - 1)

    def require_driver(self, software: str, cuda_major: int, remedy: str) -> None:
        """Refuse software that is built for a newer CUDA than the driver supports."""
        major, rest = divmod(self._call("cuDriverGetVersion"), 1000)
        if major < cuda_major:
            driver = f"driver {_FIRST_DRIVERS[cuda_major]} or later" if cuda_major in _FIRST_DRIVERS else "a new driver"
            raise DeviceError(
                f"{software} is built for CUDA {cuda_major}, and the NVIDIA driver here supports only CUDA "
                f"{major}.{rest // 10}. Install {driver}" + (f", or {remedy}" if major == min(_FIRST_DRIVERS) else "")
            )

    def open(self) -> None:
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)

    def release(self) -> None:
        """Undo one `open`. The driver keeps the context for as long as anyone retains it."""
        self._call("cuDevicePrimaryCtxRelease", self._device)

    def close(self) -> None:
        try:
            with self.current():
                self._owned.close()
        finally:
            self.release()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current in this thread, and put the caller's own back afterwards.

        By default, a thread that waits for the GPU breaks a CUDA graph that ONNX Runtime is capturing in another
        thread, as it does when a server reloads under traffic. The thread-local capture mode prevents that.
        """
        self._call("cuCtxPushCurrent", self._context)
        mode = self._call("cuThreadExchangeStreamCaptureMode", self._thread_local)
        try:
            yield
        finally:
            self._driver.cuThreadExchangeStreamCaptureMode(mode)
            self._call("cuCtxPopCurrent")

    def device_memory(self, size: int) -> int:
        """Return the address of new device memory, which is aligned to 256 bytes as TensorRT requires."""
        return int(self._own(self._call("cuMemAlloc", max(size, 1)), "cuMemFree"))

    def pinned_memory(self, size: int) -> NDArray[np.uint8]:
        """Return host bytes that the GPU can copy without the CPU's help."""
        address = self._own(self._call("cuMemHostAlloc", size, 0), "cuMemFreeHost")
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def stream(self) -> Any:
        flags = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return self._own(self._call("cuStreamCreate", flags), "cuStreamDestroy")

    def event(self) -> Any:
        """Return an event whose waiter sleeps. By default it would spin, and take a core from the decoders."""
        kinds = self._driver.CUevent_flags
        flags = kinds.CU_EVENT_DISABLE_TIMING.value | kinds.CU_EVENT_BLOCKING_SYNC.value
        return self._own(self._call("cuEventCreate", flags), "cuEventDestroy")

    def upload(self, address: int, pinned: NDArray[Any], stream: Any) -> None:
        self._call("cuMemcpyHtoDAsync", address, pinned.ctypes.data, pinned.nbytes, stream)

    def copy(self, address: int, source: int, size: int, stream: Any) -> None:
        self._call("cuMemcpyDtoDAsync", address, source, size, stream)

    def download(self, pinned: NDArray[Any], address: int, stream: Any) -> None:
        self._call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, pinned.nbytes, stream)

    def record(self, event: Any, stream: Any) -> None:
        self._call("cuEventRecord", event, stream)

    def run_after(self, event: Any, stream: Any) -> None:
        """Hold back the stream's later work until the event. The calling thread does not wait."""
        self._call("cuStreamWaitEvent", stream, event, 0)

    def wait_for(self, event: Any) -> None:
        self._call("cuEventSynchronize", event)

    def wait(self, stream: Any) -> None:
        self._call("cuStreamSynchronize", stream)

    def capture(self, enqueue: Callable[[], None], stream: Any) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream as a CUDA graph. Calling the result launches it all at once."""
        self._call("cuStreamBeginCapture", stream, self._thread_local)
        with ExitStack() as recorded:
            try:
                enqueue()
            finally:
                graph = self._call("cuStreamEndCapture", stream)
                recorded.callback(self._call, "cuGraphDestroy", graph)
            executable = self._own(self._call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
        return lambda: self._call("cuGraphLaunch", executable, stream)

    @property
    def _thread_local(self) -> Any:
        return self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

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


def _started_driver() -> Any:
    """A machine with no driver or no GPU lacks the device. A driver that fails in any other way is an error."""
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise UnusableGpuError(f"the CUDA bindings are not installed: {install_command('cuda-bindings')}") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:  # The bindings raise this if the driver's library is absent.
        raise UnavailableError(f"no working NVIDIA driver and GPU: {error}") from error
    if status.name in _ABSENT:
        raise UnavailableError(f"no working NVIDIA driver and GPU: cuInit failed with {status.name}")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(
            f"the NVIDIA driver is installed but does not start: cuInit failed with {status.name}. "
            "Check it with nvidia-smi, or pass --device cpu to run without the GPU"
        )
    return driver
