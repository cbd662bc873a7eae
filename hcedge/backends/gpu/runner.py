"""Running one graph on a GPU, with the next batch uploading while one computes.

    rows --> pinned slot --upload stream--> staging slot --compute stream--> inputs, program, outputs --> pinned slot

A CUDA graph freezes shapes and addresses. So a batch is padded to one of a few shapes, each of which is prepared once,
and all of them read and write the same buffers. The copy from a staging slot, which takes microseconds, lets two slots
feed one CUDA graph.
"""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from hcedge.arrays import Array
from hcedge.backends import CLOSED, Batch, PaddedBatch
from hcedge.backends.batching import bucketed_shapes
from hcedge.backends.gpu.driver import Gpu
from hcedge.bundle.graphs import Shape, Signature
from hcedge.errors import DeviceError

Shapes = Mapping[str, Shape]
Launch = Callable[[], None]

_SLOTS = 2


class Program(Protocol):
    """A graph as TensorRT or ONNX Runtime has loaded it. It computes on the stream that it was loaded with."""

    needs_own_thread: bool
    """Whether every launch must come from one and the same thread."""

    def prepare(self, shapes: Shapes, addresses: Mapping[str, int]) -> Launch:
        """Return what queues one run for inputs and outputs of these shapes. The inputs already hold valid rows."""

    def close(self) -> None:
        """Free the graph. Its stream is idle."""


LoadProgram = Callable[[Gpu, Any], Program]
"""Loads a program for a GPU and a stream."""


@dataclass
class _Run:
    inputs: Shapes
    outputs: Shapes
    queued: "Future[None]" = field(default_factory=Future)
    """Done when all of the run's work is on the compute stream."""
    result: "Future[Batch]" = field(default_factory=Future)
    finishing: threading.Lock = field(default_factory=threading.Lock)
    """Whoever waits for this run holds only this lock, so that others can go on starting batches."""


@dataclass
class _Slot:
    pinned: dict[str, Array]
    staging: dict[str, int]
    uploaded: Any
    downloaded: Any
    run: _Run | None = None

    def arrays(self, shapes: Shapes) -> dict[str, Array]:
        return {name: self.pinned[name][: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}


class Runner:
    """All memory is allocated once, for the largest shape. Create and close a runner with the GPU current."""

    def __init__(self, gpu: Gpu, signature: Signature, max_batch: int, load: LoadProgram) -> None:
        self._gpu, self._signature, self._lock = gpu, signature, threading.Lock()
        self._upload, self._compute = gpu.stream(), gpu.stream()
        largest = bucketed_shapes(signature, max_batch)[0]
        largest |= signature.output_shapes(largest)
        types = {name: np.dtype(tensor.dtype) for name, tensor in (signature.inputs | signature.outputs).items()}
        sizes = {name: math.prod(shape) * types[name].itemsize for name, shape in largest.items()}
        self._addresses = {name: gpu.device_memory(size) for name, size in sizes.items()}
        self._slots = deque(
            _Slot(
                {name: gpu.pinned_memory(size).view(types[name]) for name, size in sizes.items()},
                {name: gpu.device_memory(sizes[name]) for name in signature.inputs},
                gpu.event(),
                gpu.event(),
            )
            for _ in range(_SLOTS)
        )
        self._launches: dict[tuple[Shape, ...], Launch] = {}
        self._program = load(gpu, self._compute)
        # Unlike a `ThreadPoolExecutor`, this thread goes on working after the main thread has ended.
        self._waiting: queue.SimpleQueue[tuple[_Slot, _Run] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="hcedge-gpu", daemon=True)
        if self._program.needs_own_thread:
            self._thread.start()

    def submit(self, batch: PaddedBatch) -> Callable[[], Batch]:
        """Start a batch of bucketed shape. If no slot is free, first finish the oldest run and keep its outputs."""
        with self._lock:
            if not self._slots:
                raise ValueError(CLOSED)
            self._slots.rotate()
            slot, run = self._slots[0], _Run(batch.shapes, self._signature.output_shapes(batch.shapes))
            self._finish(slot, slot.run)
            batch.write(slot.arrays(run.inputs))
            if self._program.needs_own_thread:
                self._waiting.put((slot, run))
            else:
                self._queue(slot, run)
            slot.run = run

        def wait() -> Batch:
            self._finish(slot, run)
            return run.result.result()

        return wait

    def close(self) -> None:
        """Runs that were started still give their outputs."""
        with self._lock:
            for slot in self._slots:
                self._finish(slot, slot.run)
            self._slots.clear()
            if self._thread.is_alive():
                self._waiting.put(None)
                self._thread.join()
            self._launches.clear()
            self._program.close()

    def _work(self) -> None:
        while waiting := self._waiting.get():
            self._queue(*waiting)

    def _queue(self, slot: _Slot, run: _Run) -> None:
        try:
            with self._gpu.current():
                try:
                    self._enqueue(slot, run)
                except BaseException:
                    with suppress(DeviceError):  # The next run must not write to buffers that are still in use.
                        self._gpu.wait(self._upload)
                        self._gpu.wait(self._compute)
                    raise
        except BaseException as error:
            run.queued.set_exception(error)
        else:
            run.queued.set_result(None)

    def _enqueue(self, slot: _Slot, run: _Run) -> None:
        gpu, inputs = self._gpu, slot.arrays(run.inputs)
        for name, pinned in inputs.items():
            gpu.upload(slot.staging[name], pinned, self._upload)
        gpu.record(slot.uploaded, self._upload)
        gpu.run_after(slot.uploaded, self._compute)
        for name, pinned in inputs.items():
            gpu.copy(self._addresses[name], slot.staging[name], pinned.nbytes, self._compute)
        if (key := tuple(run.inputs.values())) not in self._launches:
            self._launches[key] = self._program.prepare({**run.inputs, **run.outputs}, self._addresses)
        self._launches[key]()
        for name, pinned in slot.arrays(run.outputs).items():
            gpu.download(pinned, self._addresses[name], self._compute)
        gpu.record(slot.downloaded, self._compute)

    def _finish(self, slot: _Slot, run: _Run | None) -> None:
        """Free the slot of a run, which keeps the outputs or the error for whoever started it."""
        if run is None:
            return
        with run.finishing:
            if run.result.done():
                return
            if (error := run.queued.exception()) is None:
                try:
                    with self._gpu.current():
                        self._gpu.wait_for(slot.downloaded)
                except DeviceError as failure:
                    error = failure
            if error:
                run.result.set_exception(error)
            else:
                run.result.set_result({name: pinned.copy() for name, pinned in slot.arrays(run.outputs).items()})
