"""From memes to predictions, on any backend."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import TypeVar, cast

from hcedge.arrays import Floats
from hcedge.backends import CLOSED, Backend
from hcedge.bundle.settings import Output
from hcedge.host.workers import map_in_threads
from hcedge.inference import towers
from hcedge.inference.decisions import Decider, identity
from hcedge.inference.early import EarlyStart
from hcedge.inference.jobs import Inference as Inference
from hcedge.inference.jobs import Job, JobQueue
from hcedge.inference.memes import (
    Meme,
    Prepared,
    detached_batches,
    prepare,
    sample_pairs,
    share_of_batch,
    split_for_ocr,
)
from hcedge.inference.memes import Pair as Pair
from hcedge.inference.pipeline.decoders import Decoders
from hcedge.inference.pipeline.stages import Pipeline, Steps, capacity
from hcedge.inference.prediction import FailedPrediction, Prediction, unless_failed
from hcedge.inputs.images import ImageSource
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

_Predictor = TypeVar("_Predictor", bound="Predictor")

BATCH_SIZE = 8

# Preparing a full-size meme holds the GIL for about 4% of that meme's time on a CPU. From this many cores on, the
# workers would often wait for it, so they hand their decoding to child processes.
_CORES_FOR_DECODERS = 12
_CAN_START_DECODERS = os.name == "posix"  # On Windows, a child could not inherit its connection.


class Predictor:
    """Preprocessing, a backend and thresholds. A bundle's `Classifier` and the PyTorch reference are both one."""

    def __init__(
        self,
        variant: str,
        preprocessor: Preprocessor,
        backend: Backend,
        outputs: Sequence[Output],
        fingerprint: str = "",
    ) -> None:
        self.variant = variant
        self.preprocessor = preprocessor
        self.outputs = tuple(outputs)
        self.identity = identity(fingerprint, variant, outputs, preprocessor.settings)
        self.decider = Decider(outputs, self.identity)
        self._backends = [backend]  # Popping from a list is atomic, so exactly one thread gets to close the backend.
        self._closed = self._called = False
        self._calls: set[object] = set()
        # These are kept by process, because a forked child has neither its parent's threads nor its decoders.
        self._queues: dict[int, Pipeline | JobQueue] = {}
        self._decoders: dict[int, Decoders] = {}

    @property
    def backend(self) -> Backend:
        backends = self._backends[:]
        if self._closed:
            raise ValueError(CLOSED)
        return backends[0]

    @property
    def capacity(self) -> int:
        """How many submitted memes it takes to keep every core and the device busy."""
        backend = self.backend
        return capacity(backend.workers, backend.max_batch or BATCH_SIZE)

    def predict(self, image: ImageSource, caption: str | None = None) -> Prediction:
        """Score one meme. The image is a path, bytes, a PIL image or a uint8 RGB array. Raises `InputError`.

        Without a caption, OCR reads it from the image.
        """
        return unless_failed(self.infer_batch([(image, caption)])[0].prediction)

    def predict_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Prediction]:
        """Score (image, caption) pairs lazily and in order. A bad meme gives a result whose `error` is set.

        `batch_size` pairs are read at a time. On a CPU one core scores them, and a GPU takes as many as are ready.
        If `pairs` raises, the results before that come out first.
        """
        return (inference.prediction for inference in self.infer_many(pairs, batch_size=batch_size))

    def infer_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Inference]:
        """Do as `predict_many`, and give each meme's features too."""
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        batches = detached_batches(self.preprocessor, pairs, batch_size)
        if _has_pipeline(self.backend) and isinstance(queue := self._queue(), Pipeline):
            yield from queue.map(batches, self.infer_batch)
        else:
            parts = itertools.chain.from_iterable(map(split_for_ocr, batches))
            weigh = partial(share_of_batch, batch_size)
            for inferences in map_in_threads(self.infer_batch, parts, self.backend.workers, weigh):
                yield from inferences

    def submit(self, image: ImageSource, caption: str | None = None) -> Future[Inference]:
        """Queue one meme, and return at once. It starts as soon as a worker is free, with any others that wait.

        The image must not change until the future is done. The queue has no bound: see `capacity`.
        """
        job = Job((image, caption))
        job.drop_meme_on_cancel()
        self._queue().put([job])
        return job.future

    def infer_batch(self, batch: Sequence[Meme]) -> list[Inference]:
        """Score one batch on this thread. It may hold memes that are prepared, or the errors of those that failed."""
        with self._call() as backend:
            if len(batch) == len(self._calls) == 1 and isinstance(batch[0], tuple):
                return [self._infer_alone(backend, batch[0])]
            prepared = self._prepare(backend, batch)
            memes = [views for views in prepared if isinstance(views, PreparedMeme)]
            backend = backend.single_threaded() if self._is_busy(backend) else backend
            features = towers.encode_views(backend, memes) if memes else []
            inferences = iter(self._decide(memes, features, towers.score_views(backend, features)))
        return [Inference(views) if isinstance(views, FailedPrediction) else next(inferences) for views in prepared]

    def warm_up(self) -> None:
        """Load and start whatever the first calls would otherwise wait for."""
        self._called = True
        if isinstance(queue := self._queue(), Pipeline):
            queue.warm_up()
        with self._call() as backend:
            for preprocessor, runner in (
                (self.preprocessor, backend),
                (self.preprocessor.single_threaded(), backend.single_threaded()),
            ):
                memes = [
                    views for pair in sample_pairs() if isinstance(views := prepare(preprocessor, pair), PreparedMeme)
                ]
                if memes:
                    towers.score_views(runner, towers.encode_views(runner, memes))

    def close(self) -> None:
        """Refuse new calls, and free the model's memory as soon as the calls that are running have ended."""
        self._closed = True
        if queue := self._queues.pop(os.getpid(), None):
            queue.close()
        self._free_if_done()

    def __enter__(self: _Predictor) -> _Predictor:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def _infer_alone(self, backend: Backend, pair: Pair) -> Inference:
        repeated, self._called = self._called, True  # A program that scores only one meme loads nothing more for it.
        with EarlyStart(backend, on_cpu=repeated) as early:
            views = prepare(self.preprocessor, pair, on_windows=early.start_windows, on_pictures=early.start_pictures)
            if isinstance(views, FailedPrediction):
                return Inference(views)
            features = [early.features(views)]
        return self._decide([views], features, towers.score_views(backend, features))[0]

    def _prepare(self, backend: Backend, batch: Sequence[Meme]) -> list[Prepared]:
        if not self._is_busy(backend):
            return [prepare(self.preprocessor, meme) for meme in batch]
        preprocessor = self.preprocessor.single_threaded()
        if backend.workers < _CORES_FOR_DECODERS or not _CAN_START_DECODERS:
            return [prepare(preprocessor, meme) for meme in batch]
        if (decoders := self._decoders.get(os.getpid())) is None:
            decoders = self._decoders.setdefault(os.getpid(), Decoders(preprocessor))
        answers = decoders.prepare(batch)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return cast(list[Prepared], answers)

    def _score_in_steps(self, memes: list[PreparedMeme]) -> Steps:
        with self._call() as backend:
            encoded = towers.start_encoding(backend, memes)
            yield
            scores = towers.start_scoring(backend, features := encoded())
            yield
            return self._decide(memes, features, scores())

    def _decide(
        self, memes: list[PreparedMeme], features: list[towers.Features], scores: list[Floats]
    ) -> list[Inference]:
        return list(map(Inference, self.decider.decide(memes, features, scores), features))

    def _answer(self, jobs: list[Job]) -> None:
        """Score jobs on this thread. One caller's wrong argument is that caller's alone, so a failed batch is split."""
        try:
            inferences = self.infer_batch([job.meme for job in jobs])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
                return
            for job in jobs:
                self._answer([job])
        else:
            for job, inference in zip(jobs, inferences, strict=True):
                job.future.set_result(inference)

    def _queue(self) -> Pipeline | JobQueue:
        backend = self.backend
        if (queue := self._queues.get(os.getpid())) is None:
            if _has_pipeline(backend):
                queue = Pipeline(self.preprocessor, backend, self._score_in_steps)
            else:
                queue = JobQueue(self._answer, backend.workers, BATCH_SIZE)
            queue = self._queues.setdefault(os.getpid(), queue)
            if self._closed:  # Another thread closed the predictor meanwhile, and did not see this queue.
                self.close()
        return queue

    @contextmanager
    def _call(self) -> Iterator[Backend]:
        """Count a call, and keep the backend open until it ends."""
        self._calls.add(call := object())
        try:
            yield self.backend
        finally:
            self._calls.remove(call)
            self._free_if_done()

    def _free_if_done(self) -> None:
        if self._closed and not self._calls:
            try:
                backend = self._backends.pop()
            except IndexError:
                return
            if decoders := self._decoders.pop(os.getpid(), None):
                decoders.close()
            backend.close()

    def _is_busy(self, backend: Backend) -> bool:
        """A call spreads over the cores, until there are enough calls for most cores to have one of their own."""
        return 1 < backend.workers < 2 * len(self._calls)


def _has_pipeline(backend: Backend) -> bool:
    return backend.max_batch is not None and _CAN_START_DECODERS
