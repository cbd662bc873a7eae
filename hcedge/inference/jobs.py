"""Memes that wait for a thread, and the threads that take them in batches."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from hcedge.backends import CLOSED
from hcedge.inference.memes import Meme
from hcedge.inference.prediction import Prediction
from hcedge.inference.towers import Features
from hcedge.inputs.preprocessing import PreparedMeme


@dataclass(frozen=True)
class Inference:
    """A prediction with the features behind it, which a failed meme lacks."""

    prediction: Prediction
    features: Features | None = None


@dataclass
class Job:
    """One meme on its way to a result."""

    meme: Meme
    future: Future[Inference] = field(default_factory=Future)
    started: bool = False

    def drop_meme_on_cancel(self) -> None:
        """Free the image as soon as the job is cancelled, though the job stays queued until a thread reaches it."""
        this = weakref.ref(self)  # A cycle would keep every finished job's image until the next garbage collection.

        def drop(future: Future[Inference]) -> None:
            if future.cancelled() and (job := this()):
                job.meme = (b"", "")

        self.future.add_done_callback(drop)

    def start(self) -> bool:
        """Make the job uncancellable. Returns False if its caller has cancelled it already."""
        self.started = self.started or self.future.set_running_or_notify_cancel()
        return self.started

    @property
    def pictures(self) -> int:
        """How many pictures the meme adds to a batch. One that is not decoded yet counts as one."""
        return len(self.meme.pixels) if isinstance(self.meme, PreparedMeme) else 1


class JobQueue:
    """Gives waiting jobs to `work` in batches, oldest first. A job never waits while a thread is free.

    `work` may be a generator that pauses wherever it would wait for the device. Its thread then starts the next batch
    before it resumes this one, so the device always has work queued. Whatever `work` raises goes to its jobs' futures.
    """

    def __init__(self, work: Callable[[list[Job]], Iterable[None] | None], threads: int, largest_batch: int) -> None:
        self._work, self._threads, self._largest_batch = work, threads, largest_batch
        self._executor = ThreadPoolExecutor(threads, "hcedge")
        self._lock = threading.Lock()
        self._waiting: deque[Job] = deque()
        self._working = 0
        self._closed = False

    def put(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            if not self._closed:
                for _ in range(min(self._threads - self._working, len(jobs))):
                    self._executor.submit(self._drain)
                    self._working += 1
                self._waiting.extend(jobs)
                return
        _refuse(jobs)

    def close(self) -> None:
        """Fail the jobs that still wait. The threads end once they have finished the batches that they hold."""
        with self._lock:
            self._closed, waiting, self._waiting = True, self._waiting, deque()
            self._executor.shutdown(wait=False)
        _refuse(waiting)

    def _drain(self) -> None:
        paused: list[Iterator[bool]] = []
        while (batch := self._take(or_leave=not paused)) or paused:
            if batch := [job for job in batch if job.start()]:
                paused.insert(0, self._steps(batch))
            paused = [steps for steps in paused if next(steps, False)]

    def _take(self, *, or_leave: bool) -> list[Job]:
        """Take one thread's share of what is waiting, so that a few jobs still spread over all the threads."""
        batch: list[Job] = []
        with self._lock:
            share, room = math.ceil(len(self._waiting) / self._threads), self._largest_batch
            while len(batch) < share and ((room := room - self._waiting[0].pictures) >= 0 or not batch):
                batch.append(self._waiting.popleft())
            if or_leave and not batch:
                self._working -= 1
        return batch

    def _steps(self, batch: list[Job]) -> Iterator[bool]:
        try:
            for _ in self._work(batch) or ():
                yield True
        except BaseException as error:  # A caller who waits for a future must never be left waiting.
            for job in batch:
                if not job.future.done():
                    job.future.set_exception(error)


def _refuse(jobs: Iterable[Job]) -> None:
    for job in jobs:
        if job.start():
            job.future.set_exception(ValueError(CLOSED))
