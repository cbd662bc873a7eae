"""Using a classifier from asyncio, with a bound on the work that waits."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future

from hcedge.backends import CLOSED
from hcedge.errors import OverloadedError
from hcedge.inference.prediction import Prediction, unless_failed
from hcedge.inference.predictor import Inference, Predictor
from hcedge.inputs.images import ImageSource

MAX_PENDING = 64


class AsyncClassifier:
    """Scores memes off the event loop. A call starts at once if it can, and calls that must wait are batched.

    Use it from one event loop. Closing it leaves `classifier` open.

    Args:
        max_pending: How many memes may be waiting or running. One more raises `OverloadedError`. By default it is 64,
            or more where the cores and the device need more to stay busy.
    """

    def __init__(self, classifier: Predictor, *, max_pending: int | None = None) -> None:
        self.max_pending = max(MAX_PENDING, classifier.capacity) if max_pending is None else max_pending
        if self.max_pending < 1:
            raise ValueError("max_pending must be at least 1")
        self._classifier = classifier
        self._pending: set[Future[Inference]] = set()
        self._closed = False

    @property
    def pending(self) -> int:
        """How many memes are waiting or running. One that was cancelled after it started counts until it ends."""
        return len(self._pending)

    def check_room(self) -> None:
        """Raise `OverloadedError` if `predict` would do so now."""
        if (pending := self.pending) >= self.max_pending:
            raise OverloadedError(f"{pending} memes are waiting already")

    async def predict(
        self, image: ImageSource, caption: str | None = None, further_captions: Sequence[str] = ()
    ) -> Prediction:
        """Score one meme as `Classifier.predict` does. A call that is cancelled while it waits is never run."""
        return unless_failed((await self.infer(image, caption, further_captions)).prediction)

    async def infer(
        self, image: ImageSource, caption: str | None = None, further_captions: Sequence[str] = ()
    ) -> Inference:
        """Score one meme, and give its features too. A bad meme gives a prediction whose `error` is set."""
        if self._closed:
            raise ValueError(CLOSED)
        self.check_room()
        future = self._classifier.submit(image, caption, further_captions)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return await asyncio.wrap_future(future)

    async def aclose(self) -> None:
        """Take no more calls, and wait for those that were accepted."""
        self._closed = True
        await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, self._pending.copy()), return_exceptions=True))

    async def __aenter__(self) -> "AsyncClassifier":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
