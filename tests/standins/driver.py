"""A strict stand-in for `cuda.bindings.driver`.

Work on a stream runs only when someone waits for it, so code that reads a result early gets garbage, and code
that overwrites an input early gets a wrong answer. Whatever NVIDIA's docs forbid raises `Forbidden`. Every name
without an underscore is checked against the real bindings, in `test_bindings.py`.
"""

import ctypes
import enum
import functools
import itertools
import math
import threading
import types

import numpy as np


class Forbidden(BaseException):
    """Not an `Exception`, so that no handler in the product can swallow it."""


def require(condition, rule):
    if not condition:
        raise Forbidden(rule)


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_STUB_LIBRARY = 34
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901
    CUDA_ERROR_UNKNOWN = 999


class CUdevice_attribute(enum.IntEnum):
    CU_DEVICE_ATTRIBUTE_INTEGRATED = 18
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76


class CUstream_flags(enum.IntEnum):
    CU_STREAM_NON_BLOCKING = 1


class CUevent_flags(enum.IntEnum):
    CU_EVENT_BLOCKING_SYNC = 1
    CU_EVENT_DISABLE_TIMING = 2


class CUstreamCaptureMode(enum.IntEnum):
    CU_STREAM_CAPTURE_MODE_GLOBAL = 0
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1


def _api(*, needs_context=True, results=0):
    """Return (status, *results) as the bindings do. A test can make any call fail."""

    def decorate(function):
        @functools.wraps(function)
        def call(self, *arguments):
            self._calls.append(function.__name__)
            if needs_context:
                self._require_context()
            if function.__name__ in self._failing:
                return self._failing[function.__name__], *[None] * results
            with self._lock:
                result = function(self, *arguments)
            if isinstance(result, CUresult):
                return result, *[None] * results
            return CUresult.CUDA_SUCCESS, *[result] * results

        call.results = results
        return call

    return decorate


class _Stream:
    def __init__(self, handle):
        self.handle, self.queue, self.recording, self.spoilt = handle, [], None, False
        self.done = 0  # How many pieces of work have run.
        self.follows = {}  # By stream, how much of its work comes before all of this stream's later work.

    def run_to(self, count):
        while self.done < count:
            self.done += 1
            self.queue.pop(0)[0]()

    @property
    def queued(self):
        return self.done + len(self.queue)

    def __int__(self):
        return self.handle


class Driver(types.ModuleType):
    CUresult, CUdevice_attribute = CUresult, CUdevice_attribute
    CUstream_flags, CUstreamCaptureMode, CUevent_flags = CUstream_flags, CUstreamCaptureMode, CUevent_flags

    def __init__(self):
        super().__init__("cuda.bindings.driver")
        self._name, self._calls, self._failing = "Stand-in", [], {}
        # By default it is an 8 GB Orin Nano.
        self._capability, self._integrated, self._total, self._free_bytes, self._version = 87, 1, 8e9, 8e9, 13000
        self._events, self._lock, self._capturing_globally = {}, threading.RLock(), False
        self._handles = itertools.count(1 << 32, 1 << 32)
        self._device, self._pinned, self._streams, self._graphs = {}, {}, {}, {}
        self._thread, self._retained, self._blocking = threading.local(), 0, set()

    def _alive(self):
        return sum(map(len, (self._device, self._pinned, self._streams, self._graphs, self._events))) + self._retained

    def _become(self, name, capability, gigabytes):
        self._name, self._capability, self._integrated, self._total = name, capability, 0, gigabytes * 1e9

    def _require_free_to_wait(self):
        unsafe = self._capturing_globally and not getattr(self._thread, "mode", 0)
        require(not unsafe, "a thread in the global mode must not wait while another captures in that mode")

    def _require_context(self):
        require(getattr(self._thread, "contexts", None), "a context must be current in the calling thread")

    def _busy(self):
        return [stream for stream in self._streams.values() if stream.queue]

    def _memory(self, address, size):
        require(address in self._device, "device memory must be allocated")
        require(size <= len(self._device[address]), "access past the end of device memory")
        return self._device[address][:size]

    def _array(self, address, dtype, shape):
        return self._memory(address, math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def _host(self, address, size):
        require(address in self._pinned, "asynchronous copies need pinned memory")
        require(size <= len(self._pinned[address]), "access past the end of pinned memory")
        return self._pinned[address][:size]

    def _enqueue(self, handle, work, addresses):
        require(int(handle) in self._streams, "work needs a live stream other than the default one")
        stream = self._streams[int(handle)]
        if stream.recording is not None:
            return stream.recording.append((work, addresses))
        in_use = {
            address
            for other in self._busy()
            if other is not stream
            for _, used in other.queue[max(stream.follows.get(other, 0) - other.done, 0) :]
            for address in used
        }
        require(in_use.isdisjoint(addresses), "two streams must not use the same memory unless an event orders them")
        stream.queue.append((work, addresses))
        return None

    def _free(self, pool, handle):
        require(not any(handle in used for stream in self._busy() for _, used in stream.queue), "freed while in use")
        require(pool.pop(handle, None) is not None, "freed twice")

    @_api(needs_context=False)
    def cuInit(self, Flags):
        require(Flags == 0, "cuInit takes 0")

    @_api(needs_context=False, results=1)
    def cuDeviceGetCount(self):
        return 2

    @_api(needs_context=False, results=1)
    def cuDriverGetVersion(self):
        return self._version

    @_api(needs_context=False, results=1)
    def cuDeviceTotalMem(self, dev):
        return int(self._total)

    @_api(needs_context=False, results=1)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        require(isinstance(mode, CUstreamCaptureMode), "a mode is an enum member")
        earlier, self._thread.mode = CUstreamCaptureMode(getattr(self._thread, "mode", 0)), mode
        return earlier

    @_api(needs_context=False, results=1)
    def cuDeviceGet(self, ordinal):
        return ordinal

    @_api(needs_context=False, results=1)
    def cuDeviceGetAttribute(self, attrib, dev):
        require(isinstance(attrib, CUdevice_attribute), "an attribute is an enum member")
        return {18: self._integrated, 75: self._capability // 10, 76: self._capability % 10}[attrib]

    @_api(needs_context=False, results=1)
    def cuDeviceGetName(self, length, dev):
        return (self._name.encode() + b"\0").ljust(length)

    @_api(needs_context=False, results=1)
    def cuDevicePrimaryCtxRetain(self, dev):
        self._retained += 1
        return "primary"

    @_api(needs_context=False)
    def cuDevicePrimaryCtxRelease(self, dev):
        require(self._retained, "released more often than retained")
        self._retained -= 1

    @_api(needs_context=False)
    def cuCtxPushCurrent(self, ctx):
        require(ctx == "primary" and self._retained, "the context must be retained")
        self._thread.contexts = getattr(self._thread, "contexts", 0) + 1

    @_api(results=1)
    def cuCtxPopCurrent(self):
        self._thread.contexts -= 1

    @_api(results=1)
    def cuMemAlloc(self, bytesize):
        require(bytesize > 0, "cannot allocate 0 bytes")
        if bytesize + sum(map(len, self._device.values())) > self._free_bytes:
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY
        self._device[address := next(self._handles)] = np.full(bytesize, 0xFF, np.uint8)
        return address

    @_api()
    def cuMemFree(self, dptr):
        self._free(self._device, dptr)

    @_api(results=1)
    def cuMemHostAlloc(self, bytesize, Flags):
        memory = np.full(bytesize, 0xFF, np.uint8)
        self._pinned[ctypes.addressof(np.ctypeslib.as_ctypes(memory))] = memory
        return memory.ctypes.data

    @_api()
    def cuMemFreeHost(self, p):
        self._free(self._pinned, p)

    @_api()
    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        def copy():
            self._memory(dstDevice, ByteCount)[:] = self._host(srcHost, ByteCount)

        self._enqueue(hStream, copy, {dstDevice, srcHost})

    @_api()
    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        def copy():
            self._host(dstHost, ByteCount)[:] = self._memory(srcDevice, ByteCount)

        self._enqueue(hStream, copy, {dstHost, srcDevice})

    @_api()
    def cuMemcpyDtoDAsync(self, dstDevice, srcDevice, ByteCount, hStream):
        def copy():
            self._memory(dstDevice, ByteCount)[:] = self._memory(srcDevice, ByteCount)

        self._enqueue(hStream, copy, {dstDevice, srcDevice})

    @_api(results=1)
    def cuEventCreate(self, Flags):
        self._events[handle := next(self._handles)] = ()
        if Flags & CUevent_flags.CU_EVENT_BLOCKING_SYNC:
            self._blocking.add(handle)
        return handle

    @_api()
    def cuEventDestroy(self, hEvent):
        self._free(self._events, hEvent)

    @_api()
    def cuEventRecord(self, hEvent, hStream):
        require(hEvent in self._events and hStream.recording is None, "the event must be live, and not captured")
        self._events[hEvent] = hStream, hStream.queued

    @_api()
    def cuStreamWaitEvent(self, hStream, hEvent, Flags):
        require(self._events[hEvent], "waiting for an event that was never recorded orders nothing")
        other, count = self._events[hEvent]
        self._enqueue(hStream, lambda: other.run_to(count), set())
        hStream.follows[other] = count

    @_api()
    def cuEventSynchronize(self, hEvent):
        self._require_free_to_wait()
        require(hEvent in self._blocking, "waiting for an event without CU_EVENT_BLOCKING_SYNC spins on a core")
        stream, count = self._events[hEvent]
        stream.run_to(count)

    @_api(results=1)
    def cuStreamCreate(self, Flags):
        require(Flags == 1, "a blocking stream cannot be captured while another thread uses the default stream")
        stream = _Stream(next(self._handles))
        return self._streams.setdefault(int(stream), stream)

    @_api()
    def cuStreamDestroy(self, hStream):
        self._free(self._streams, int(hStream))
        hStream.follows.clear()

    @_api()
    def cuStreamSynchronize(self, hStream):
        require(hStream.recording is None, "a capturing stream must not be synchronised")
        self._require_free_to_wait()
        hStream.run_to(hStream.queued)

    @_api()
    def cuStreamBeginCapture(self, hStream, mode):
        require(hStream.recording is None and isinstance(mode, CUstreamCaptureMode), "already capturing")
        hStream.recording, hStream.spoilt = [], False

    @_api(results=1)
    def cuStreamEndCapture(self, hStream):
        recorded, hStream.recording = hStream.recording, None
        if hStream.spoilt:
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        self._graphs[handle := next(self._handles)] = recorded
        return handle

    @_api(results=1)
    def cuGraphInstantiate(self, hGraph, flags):
        self._graphs[handle := next(self._handles)] = tuple(self._graphs[hGraph])
        return handle

    @_api()
    def cuGraphLaunch(self, hGraphExec, hStream):
        require(isinstance(self._graphs.get(hGraphExec), tuple), "only a live executable graph can be launched")
        for work, addresses in self._graphs[hGraphExec]:
            self._enqueue(hStream, work, addresses)

    @_api()
    def cuGraphDestroy(self, hGraph):
        self._free(self._graphs, hGraph)

    @_api()
    def cuGraphExecDestroy(self, hGraphExec):
        self._free(self._graphs, hGraphExec)
