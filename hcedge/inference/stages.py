"""The stages that every meme goes through, in one queue.

    upload --> prepare --+--> text tower ---+--> head and decision --> future
                         +--> image tower --+

A tower's input joins the queue as soon as it is ready. So with a core to spare, the text tower runs while the image is
decoded, and the image tower while OCR reads. With none to spare, the towers' inputs gather into batches.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from hcedge.arrays import Floats
from hcedge.backends import CLOSED, Backend
from hcedge.host.queue import Lanes, Queue, Stage
from hcedge.inference import towers
from hcedge.inference.decisions import Decider
from hcedge.inference.decoders import CAN_START, Decoders
from hcedge.inference.memes import Prepared, Upload, prepare
from hcedge.inference.prediction import FailedPrediction, Prediction
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

BATCH_SIZE = 8
"""How many captions fill a run of the text tower on a CPU."""

_DEVICE_LANES = 2  # One batch is uploaded while another is computed.
_MEMES_PER_DECODER_CALL = 64  # One call costs the main process about as much as 20 memes do.
_MEMES_PER_HEAD_RUN = 64
_FEW_MEMES = 8  # So few are prepared sooner than a decoder process starts.


@dataclass(frozen=True)
class Inference:
    """A prediction with what is behind it. A meme that could not be decoded has neither features nor `meme`."""

    prediction: Prediction
    features: towers.Features | None = None
    meme: PreparedMeme | None = None


@dataclass
class _Job:
    stages: "Stages"
    """A job keeps the queue alive, even if its caller has dropped the classifier."""
    upload: list[Upload]
    """The upload is in a list that is emptied if the caller cancels, which frees the image at once."""
    future: Future[Inference] = field(default_factory=Future)
    prepared: Prepared | None = None
    failure: Exception | None = None
    image: list[Floats] = field(default_factory=list)
    text: list[Floats] = field(default_factory=list)
    """Each tower's features, part by part."""
    steps_left: int = 1
    """Preparing is one step, and each part is another."""


class _Part(NamedTuple):
    """Some of a job's pictures or caption windows, and the place for their features."""

    job: _Job
    rows: Sequence[Any]
    into: list[Floats]
    place: int
    early: bool
    """Whether preparing goes on beside it, and needs a core."""


def capacity(backend: Backend) -> int:
    """Return how many memes must be on their way so that neither the cores nor the device wait for work."""
    batch = backend.max_batch or BATCH_SIZE
    return 2 * backend.workers * min(_MEMES_PER_DECODER_CALL, batch) + (2 * _DEVICE_LANES + 1) * batch


class Stages:
    """One process's queue and decoder processes. On a CPU all stages share the cores, and on a GPU each has lanes."""

    def __init__(self, preprocessor: Preprocessor, backend: Backend, decider: Decider) -> None:
        self._preprocessor, self._backend, self._decider = preprocessor, backend, decider
        cores, gpu_batch = Lanes(backend.workers), backend.max_batch
        this = weakref.proxy(self)  # A cycle would keep a dropped classifier's weights until a garbage collection.

        def tower(work: Callable[..., None], cpu_batch: int) -> Stage[_Part]:
            if gpu_batch:
                return Stage(partial(work, this), Lanes(_DEVICE_LANES), gpu_batch)
            # A batch holds no more than one core's share of the memes, or else the other cores would stand idle.
            return Stage(partial(work, this), cores, cpu_batch, lambda: min(cpu_batch, this._jobs // cores.count))

        self._preparing = Stage(partial(Stages._prepare, this), cores, min(gpu_batch or 1, _MEMES_PER_DECODER_CALL))
        self._text = tower(Stages._encode_windows, BATCH_SIZE)
        self._image = tower(Stages._encode_pictures, backend.signatures["image"].cpu_run_size)
        # Looking up known memes can be slow, so beside a GPU it gets a lane for each core.
        deciding = Lanes(max(backend.workers, _DEVICE_LANES)) if gpu_batch else cores
        self._deciding = Stage(partial(Stages._decide, this), deciding, _MEMES_PER_HEAD_RUN)
        self._queue = Queue([self._preparing, self._text, self._image, self._deciding])
        self._decoders = Decoders(preprocessor, backend) if gpu_batch and CAN_START else None
        self._lock = threading.Lock()
        self._jobs, self._closed = 0, False
        self._is_warm = False
        """Until this is set, nothing is loaded for the sake of overlap, so a program of one meme starts sooner."""

    def submit(self, upload: Upload) -> Future[Inference]:
        job = _Job(self, held := [upload])
        job.future.add_done_callback(lambda _: held.clear())
        with self._lock:
            if self._closed:
                raise ValueError(CLOSED)
            self._queue.put(self._preparing, job)
            self._jobs += 1
        return job.future

    def warm_up(self) -> None:
        self._is_warm = True
        if self._decoders:
            self._decoders.warm_up()

    def close(self) -> None:
        """Refuse the jobs that have not started. The backend is closed once the others have finished."""
        with self._lock:
            if self._closed:
                return
            self._closed, waiting = True, self._queue.clear(self._preparing)
            self._jobs += 1  # Exactly one thread then sees the count fall to 0.
        for job in waiting:
            if job.future.set_running_or_notify_cancel():
                job.future.set_exception(ValueError(CLOSED))
        self._leave(len(waiting) + 1)

    @property
    def _is_busy(self) -> bool:
        """A meme spreads over the cores, until there are enough memes for most cores to have one of their own."""
        return 1 < self._backend.workers < 2 * self._jobs

    def _prepare(self, waiting: list[_Job]) -> None:
        jobs = [job for job in waiting if job.future.set_running_or_notify_cancel()]
        if len(jobs) < len(waiting):
            self._leave(len(waiting) - len(jobs))
        if self._decoders and self._jobs > _FEW_MEMES:
            for job, prepared in zip(jobs, self._decoders.prepare([job.upload[0] for job in jobs]), strict=True):
                if isinstance(prepared, PreparedMeme):
                    self._start_part(job, self._text, job.text, prepared.windows)
                    self._start_part(job, self._image, job.image, prepared.pixels)
                self._finish_preparing(job, prepared)
            return
        preprocessor = self._preprocessor.single_threaded() if self._is_busy else self._preprocessor
        for job in jobs:
            is_read = job.upload[0].caption is None
            on_windows = partial(self._start_part, job, self._text, job.text, early=not is_read)
            on_pictures = partial(self._start_part, job, self._image, job.image, early=is_read)
            prepared = prepare(preprocessor, job.upload[0], on_windows=on_windows, on_pictures=on_pictures)
            self._finish_preparing(job, prepared)

    def _start_part(self, job: _Job, tower: Stage[_Part], into: list[Floats], rows: Any, early: bool = False) -> None:
        with self._lock:
            job.steps_left += 1
        into.append(np.empty(0))
        self._queue.put(tower, _Part(job, rows, into, len(into) - 1, early), len(rows))

    def _finish_preparing(self, job: _Job, prepared: Prepared) -> None:
        job.prepared = replace(prepared, source=job.upload[0].image) if isinstance(prepared, PreparedMeme) else prepared
        self._finish_step(job)

    def _encode_windows(self, parts: list[_Part]) -> None:
        self._encode(towers.encode_windows, parts)

    def _encode_pictures(self, parts: list[_Part]) -> None:
        self._encode(towers.encode_frames, parts)

    def _encode(self, encode: Callable[[Backend, Any], Floats], parts: list[_Part]) -> None:
        one_core = self._is_busy or (parts[0].early and self._is_warm)
        try:
            rows = [row for part in parts for row in part.rows]
            features = encode(self._backend.single_threaded() if one_core else self._backend, rows)
            for part, found in zip(parts, towers.split(features, [len(part.rows) for part in parts]), strict=True):
                part.into[part.place] = found
        except Exception as error:
            for part in parts:
                part.job.failure = error
        for part in parts:
            self._finish_step(part.job)

    def _finish_step(self, job: _Job) -> None:
        with self._lock:
            job.steps_left -= 1
            if job.steps_left:
                return
        self._queue.put(self._deciding, job)

    def _decide(self, jobs: list[_Job]) -> None:
        scorable = [job for job in jobs if isinstance(job.prepared, PreparedMeme) and job.failure is None]
        try:
            inferences = iter(self._score(scorable) if scorable else ())
        except Exception as error:
            for job in scorable:
                job.failure = error
        self._is_warm = True
        self._leave(len(jobs))  # This comes first, so that a caller's next meme finds the cores free.
        for job in jobs:
            if isinstance(job.prepared, FailedPrediction):
                job.future.set_result(Inference(job.prepared))
            elif failure := (job.prepared if isinstance(job.prepared, Exception) else job.failure):
                job.future.set_exception(failure)
            else:
                job.future.set_result(next(inferences))

    def _score(self, jobs: list[_Job]) -> list[Inference]:
        memes = [cast(PreparedMeme, job.prepared) for job in jobs]
        features = [towers.Features(np.concatenate(job.image), np.concatenate(job.text)) for job in jobs]
        scores = towers.score_views(self._backend.single_threaded() if self._is_busy else self._backend, features)
        return list(map(Inference, self._decider.decide(memes, features, scores), features, memes))

    def _leave(self, count: int) -> None:
        with self._lock:
            self._jobs -= count
            if self._jobs or not self._closed:
                return
        if self._decoders:
            self._decoders.close()
        self._backend.close()
