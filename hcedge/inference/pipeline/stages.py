"""The pipeline's two stages, decoding and the device, and the queue in front of each."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import cast

from hcedge.backends import Backend
from hcedge.host.workers import HeldBack, results_in_order
from hcedge.inference.jobs import Inference, Job, JobQueue
from hcedge.inference.memes import BYTES_PER_BATCH, Meme, held_bytes
from hcedge.inference.pipeline.decoders import Decoders
from hcedge.inference.prediction import FailedPrediction
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

Steps = Generator[None, None, list[Inference]]
"""Scoring one batch, with a pause wherever the thread would wait for the device."""

_MEMES_PER_DECODER_CALL = 64  # One call costs the main process about as much as 20 memes do.
_SHORT_STREAM = 8
_CALLS_PER_DECODER = 2  # One call is being decoded, and the next is waiting.
_BATCHES_AFTER_DECODING = 5  # One is filling, two are in the towers, one is in the head, and one awaits the caller.


def capacity(decoders: int, max_batch: int) -> int:
    """Return how many memes must be on their way so that neither the decoders nor the device wait for work."""
    return _CALLS_PER_DECODER * decoders * min(_MEMES_PER_DECODER_CALL, max_batch) + _BATCHES_AFTER_DECODING * max_batch


class Pipeline:
    """Decodes and scores the jobs that are put in. Threads and decoders start when there is first work for them."""

    def __init__(
        self, preprocessor: Preprocessor, backend: Backend, score: Callable[[list[PreparedMeme]], Steps]
    ) -> None:
        decoders, max_batch = backend.workers, backend.max_batch or 1
        self._count, self._score_views = decoders, score
        self._capacity = capacity(decoders, max_batch)
        self._decoders = Decoders(preprocessor, self._capacity)
        self._decoding = JobQueue(self._decode, decoders, min(_MEMES_PER_DECODER_CALL, max_batch))
        self._device = JobQueue(self._score, 1, max_batch)

    def put(self, jobs: Sequence[Job]) -> None:
        self._decoding.put(jobs)

    def map(
        self, batches: Iterator[Sequence[Meme]], score_here: Callable[[Sequence[Meme]], list[Inference]]
    ) -> Iterator[Inference]:
        """Score a stream of detached memes in order, reading only so far ahead as keeps both stages busy.

        A very short stream goes to `score_here`, which finishes it sooner than a decoder would start.
        """
        source = HeldBack(batches)
        first = list(itertools.islice(source, 2))
        if len(first) == 1 and len(first[0]) <= _SHORT_STREAM:
            yield from score_here(first[0])
        else:
            yield from results_in_order(self._start(itertools.chain(first, source)), self._capacity)
        source.raise_failure()

    def warm_up(self) -> None:
        self._decoders.warm_up(self._count)

    def close(self) -> None:
        self._decoding.close()
        self._device.close()
        self._decoders.close()

    def _start(self, batches: Iterable[Sequence[Meme]]) -> Iterator[tuple[Future[Inference], int]]:
        """Yield each meme's future and its weight. A large file counts as several memes, which bounds the memory."""
        bytes_per_meme = _CALLS_PER_DECODER * self._count * BYTES_PER_BATCH // self._capacity
        for batch in batches:
            self.put(jobs := [Job(meme) for meme in batch])
            for job, meme in zip(jobs, batch, strict=True):
                yield job.future, 1 + held_bytes(meme) // bytes_per_meme

    def _decode(self, jobs: list[Job]) -> None:
        for job, answer in zip(jobs, self._decoders.prepare([job.meme for job in jobs]), strict=True):
            if isinstance(answer, Exception):
                job.future.set_exception(answer)
            elif isinstance(answer, FailedPrediction):
                job.future.set_result(Inference(answer))
            else:
                job.meme = answer
        self._device.put([job for job in jobs if isinstance(job.meme, PreparedMeme)])

    def _score(self, jobs: list[Job]) -> Iterator[None]:
        memes = [cast(PreparedMeme, job.meme) for job in jobs]
        try:
            inferences = yield from self._score_views(memes)
        finally:
            for views in memes:
                self._decoders.release(views)
        for job, inference in zip(jobs, inferences, strict=True):
            job.future.set_result(inference)
