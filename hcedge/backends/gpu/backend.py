"""A variant's graphs on a GPU. Each has its own streams, so the towers run side by side."""

import threading
import traceback
import weakref
from collections.abc import Callable, Mapping

from hcedge.backends import Backend, Batch, PaddedBatch
from hcedge.backends.gpu.driver import SMALL_BATCH, Gpu
from hcedge.backends.gpu.runner import LoadProgram, Runner
from hcedge.backends.probes import check_probes
from hcedge.backends.request import Request
from hcedge.bundle.index import Variant
from hcedge.errors import DeviceError, OutOfMemoryError
from hcedge.host.forks import PerProcess
from hcedge.host.machine import usable_cores
from hcedge.host.progress import log

STARTING = threading.RLock()
"""Loading and freeing wait for the whole GPU, which would break a CUDA graph that another thread is capturing."""


class GpuBackend(Backend):
    """It has run every shape and matched the bundle's probes by the time that it exists."""

    def __init__(
        self,
        request: Request,
        variant: Variant,
        gpu: Gpu,
        engine: str,
        programs: Mapping[str, LoadProgram],
        max_batch: int,
    ) -> None:
        self.hardware, self.workers = f"{gpu.name}, {engine}", request.threads or usable_cores()
        self.signatures = {name: graph.signature for name, graph in variant.graphs.items()}
        self.max_batch, self._opened = max_batch, PerProcess(_refuse_fork, gpu)
        self._runners: dict[str, Runner] = {}
        with STARTING:
            gpu.open()
            self._release = weakref.finalize(self, _release, self._opened, self._runners)
            self._release.atexit = False
            try:
                with gpu.current():
                    for name, load in programs.items():
                        self._runners[name] = Runner(gpu, self.signatures[name], max_batch, load)
                check_probes(self, request, variant)
            except BaseException as error:
                _drop_locals(error)
                self._release()
                raise

    def submit(self, name: str, batch: PaddedBatch) -> Callable[[], Batch]:
        self._opened.get()
        return self._runners[name].submit(batch)

    def close(self) -> None:
        with STARTING:
            self._release()


def with_fitting_batch(request: Request, gpu: Gpu, open_at: Callable[[int], GpuBackend]) -> GpuBackend:
    """Open a backend at the largest batch that was asked for, or else at one that fits the GPU's memory."""
    if request.engine_options.max_batch:
        return open_at(request.engine_options.max_batch)
    try:
        return open_at(gpu.max_batch)
    except OutOfMemoryError:
        if gpu.max_batch == SMALL_BATCH:
            raise
    log.warning("The GPU has too little free memory for batches of %d, so they hold %d", gpu.max_batch, SMALL_BATCH)
    return open_at(SMALL_BATCH)


def _drop_locals(error: BaseException | None) -> None:
    """A traceback's frames would keep a failed attempt's sessions, and their GPU memory, during the next attempt."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _refuse_fork() -> Gpu:
    raise DeviceError(
        "CUDA does not survive a fork: create the Classifier in each worker (with gunicorn, turn off preload_app)"
    )


def _release(opened: PerProcess[Gpu], runners: Mapping[str, Runner]) -> None:
    if gpu := opened.held():
        with gpu.current():
            for runner in runners.values():
                runner.close()
        gpu.close()
