"""A variant's engines as a backend."""

import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from hcedge.backends import Backend, Batch
from hcedge.backends.trt.engines import Engine
from hcedge.backends.trt.gpu import Gpu
from hcedge.backends.trt.runner import Runner
from hcedge.host.forks import refuse_forked
from hcedge.host.machine import usable_cores


class TensorRtBackend(Backend):
    """Takes over `gpu`. Calls from several threads take turns, because a TensorRT context is not thread-safe."""

    def __init__(self, gpu: Gpu, engines: Mapping[str, Engine]) -> None:
        self._gpu, self._lock, self._process = gpu, threading.Lock(), os.getpid()
        first = next(iter(engines.values()))
        library = first.library
        self.hardware, self.workers = f"{gpu.name}, {library.name}", usable_cores()
        self.signatures = {name: engine.signature for name, engine in engines.items()}
        self.max_batch = first.max_batch
        self._runners: dict[str, Runner] = {}
        runtime: list[Any] = []
        self._release = weakref.finalize(self, _release, gpu, self._runners, runtime, self._process)
        self._release.atexit = False
        try:
            with gpu.current():
                for engine in engines.values():
                    engine.plan()  # every build comes first, while no engine takes up memory
                runtime.append(library.trt.Runtime(library.logger))
                for name, engine in engines.items():
                    self._runners[name] = Runner(gpu, runtime[0], engine)
        except BaseException:
            self._release()
            raise

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._release()

    def run(self, batches: Mapping[str, Batch]) -> dict[str, Batch]:
        refuse_forked(self._process)
        with self._lock:
            if not self._release.alive:
                raise ValueError("this classifier is closed")
            with self._gpu.current():
                return self._run_together(batches)

    def _run_together(self, batches: Mapping[str, Batch]) -> dict[str, Batch]:
        """Start every engine before waiting for any, so that they run side by side."""
        try:
            shapes = {name: self._runners[name].submit(batch) for name, batch in batches.items()}
            return {name: self._runners[name].collect(shapes[name]) for name in batches}
        except BaseException:
            for name in batches:  # The next call must not write to buffers that are still in flight.
                self._runners[name].wait()
            raise


def _release(gpu: Gpu, runners: dict[str, Runner], runtime: list[Any], process: int) -> None:
    if process == os.getpid():
        with gpu.current():
            for runner in runners.values():
                runner.close()
            runtime.clear()
        gpu.close()
