"""An asyncio front for a classifier."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType

from hcedge.errors import OverloadedError
from hcedge.inference.prediction import Prediction, unless_failed
from hcedge.inference.predictor import BATCH_SIZE, Inference, Pair, Predictor
from hcedge.inputs.images import ImageSource

MAX_PENDING = 64


class AsyncClassifier:
    """Scores memes off the event loop. A call starts at once if it can, and those that must wait go as one batch.

    Use it from one event loop. It does not own `classifier`.

    Args:
        max_pending: How many memes may be waiting or running. One more raises `OverloadedError`.
        max_batch: The most memes in one batch.
    """

    def __init__(self, classifier: Predictor, *, max_pending: int | None = None, max_batch: int = BATCH_SIZE) -> None:
        max_pending = MAX_PENDING if max_pending is None else max_pending
        if min(max_pending, max_batch) < 1:
            raise ValueError("max_pending and max_batch must be at least 1")
        self._classifier, self.max_pending, self._max_batch = classifier, max_pending, max_batch
        self._workers = classifier.backend.workers
        self._threads = ThreadPoolExecutor(self._workers, "hcedge")
        self._waiting: dict[asyncio.Future[Inference], Pair] = {}
        self._running: dict[asyncio.Task[None], int] = {}
        self._closed = False

    @property
    def pending(self) -> int:
        return len(self._waiting) + sum(self._running.values())

    def check_room(self) -> None:
        """Raise `OverloadedError` if `predict` would now."""
        if self.pending >= self.max_pending:
            raise OverloadedError(f"{self.pending} memes are waiting already")

    async def predict(self, image: ImageSource, caption: str | None = None) -> Prediction:
        """As `Classifier.predict`. A call that is cancelled while it waits is never run."""
        return unless_failed((await self.infer(image, caption)).prediction)

    async def infer(self, image: ImageSource, caption: str | None = None) -> Inference:
        if self._closed:
            raise ValueError("this classifier is closed")
        self.check_room()
        answer: asyncio.Future[Inference] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = image, caption
        asyncio.get_running_loop().call_soon(self._dispatch)  # after the other calls of this turn of the loop
        try:
            return await answer
        finally:
            self._waiting.pop(answer, None)

    async def aclose(self) -> None:
        """Finish the calls that were accepted, and take no more."""
        self._closed = True
        self._dispatch()
        while self._running:
            await asyncio.wait(self._running)
        self._threads.shutdown()

    async def __aenter__(self) -> "AsyncClassifier":
        return self

    async def __aexit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        await self.aclose()

    def _dispatch(self) -> None:
        """Share what is waiting among the free workers, oldest first."""
        while self._waiting and (free := self._workers - len(self._running)):
            size = min(math.ceil(len(self._waiting) / free), self._max_batch)
            batch = {answer: self._waiting.pop(answer) for answer in list(self._waiting)[:size]}
            task = asyncio.create_task(self._answer(batch))
            self._running[task] = size
            task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._dispatch()

    async def _answer(self, batch: dict[asyncio.Future[Inference], Pair]) -> None:
        outcomes = await asyncio.get_running_loop().run_in_executor(self._threads, self._score, list(batch.values()))
        for answer, outcome in zip(batch, outcomes, strict=True):
            if answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)

    def _score(self, pairs: list[Pair]) -> list[Inference | Exception]:
        """One caller's wrong argument is that caller's alone, so a batch that raises is run again one by one."""
        try:
            return list(self._classifier.infer_batch(pairs))
        except Exception as error:
            return [error] if len(pairs) == 1 else [self._score([pair])[0] for pair in pairs]
