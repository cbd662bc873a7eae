"""What the CPU's engines share: graphs that load when they are needed, and a twin that runs on one thread."""

import copy
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import ClassVar

from hcedge.backends import CLOSED, Backend, Batch, PaddedBatch
from hcedge.bundle.graphs import GraphFile
from hcedge.errors import InferenceError
from hcedge.host.forks import PerProcess
from hcedge.host.machine import cpu_name, usable_cores

Run = Callable[[Batch], Batch]
"""A loaded graph. It is safe to call from several threads."""

_MOST_CALL_THREADS = 8  # On 16 cores, one meme took 19 ms with 16 threads and 16 ms with 8.


class _Sessions:
    """One process's sessions, by graph and by whether they belong to the single-threaded twin."""

    def __init__(self, threads: int) -> None:
        self.locks: dict[tuple[str, bool], threading.Lock] = {}
        self.pool = ThreadPoolExecutor(threads, "hcedge-run")
        self.open: dict[tuple[str, bool], Run] = {}


class SharedCpuBackend(Backend):
    """An engine supplies `_load`. With `bulk`, only single-threaded sessions are loaded."""

    engine: ClassVar[str]
    max_batch = None

    def __init__(self, graphs: Mapping[str, GraphFile], threads: int | None = None, *, bulk: bool = False) -> None:
        self.hardware, self.workers = f"{cpu_name()}, {self.engine}", threads or usable_cores()
        self.call_threads = 1 if bulk else min(self.workers, _MOST_CALL_THREADS)
        self.signatures = {name: graph.signature for name, graph in graphs.items()}
        self._graphs, self._is_twin = dict(graphs), False
        self._sessions = PerProcess(partial(_Sessions, self.call_threads))
        self._twin: SharedCpuBackend | None = None
        with ThreadPoolExecutor() as pool:  # Every graph is checked now, also one that is loaded later.
            list(pool.map(lambda graph: graph.path, graphs.values()))
        with ThreadPoolExecutor(self.workers) as pool:
            eager = [name for name, signature in self.signatures.items() if not signature.lazy]
            list(pool.map(partial(self._session, twin=False), eager))
        if self.call_threads > 1:
            self._twin = copy.copy(self)
            self._twin._is_twin = True

    def single_threaded(self) -> "SharedCpuBackend":
        """Return a twin whose graphs run on the caller's thread alone. Cores that never wait for each other do more.

        The twin holds a graph's weights a second time, so it loads each graph when it first runs it.
        """
        return self._twin or self

    def close(self) -> None:
        """A call that is running keeps its session until it ends."""
        self._graphs.clear()
        self._sessions.get().open.clear()
        self._sessions.get().pool.shutdown(wait=False)

    def submit(self, name: str, batch: PaddedBatch) -> Callable[[], Batch]:
        """A lone call's runs of a graph with `spreads_runs` go side by side, on one thread each."""
        if self.signatures[name].spreads_runs and self._twin:
            with suppress(RuntimeError):  # A pool takes no work once the main thread has ended.
                return self._sessions.get().pool.submit(self._run, name, batch.arrays()).result
        outputs = self._run(name, batch.arrays())
        return lambda: outputs

    def _run(self, name: str, batch: Batch) -> Batch:
        signature = self.signatures[name]
        session = self._session(name, twin=self._is_twin and not (signature.save_memory or signature.spreads_runs))
        try:
            return session(batch)
        except Exception as error:  # An engine's errors share no base class.
            raise InferenceError(f"{self.engine} failed to run the {name} graph: {error}") from error

    def _session(self, name: str, *, twin: bool) -> Run:
        sessions = self._sessions.get()
        if (name, twin) not in sessions.open:
            with sessions.locks.setdefault((name, twin), threading.Lock()):
                if (name, twin) not in sessions.open:
                    if (graph := self._graphs.get(name)) is None:
                        raise ValueError(CLOSED)
                    threads = 1 if twin or graph.signature.spreads_runs else self.call_threads
                    sessions.open[name, twin] = self._load(name, graph, threads, twin=twin)
        return sessions.open[name, twin]

    @abstractmethod
    def _load(self, name: str, graph: GraphFile, threads: int, *, twin: bool) -> Run:
        """Load a graph whose runs each take so many threads. With one, `workers` runs may come at once."""
