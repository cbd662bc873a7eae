"""One loaded model, and whether it still works."""

import asyncio
import time
from contextlib import suppress

from hcedge.errors import InputError, OverloadedError
from hcedge.evaluation.drift import DriftMonitor
from hcedge.host.progress import log
from hcedge.inference.asynchronous import AsyncClassifier
from hcedge.inference.classifier import Classifier
from hcedge.inference.memes import sample_pairs
from hcedge.inference.prediction import Prediction, unless_failed
from hcedge.serving.refusals import describe_fault

FRESH_SECONDS = 10
"""A model that has scored a meme this recently, with no fault since, needs no test."""
STALL_SECONDS = 120
"""A model whose test has taken this long, while it scored nothing else either, counts as broken."""

_PATIENCE_SECONDS = 0.5  # How long a health check waits for a test. Kubernetes gives up after 1 second.


class ServedModel:
    """A classifier with its queue, its health and its drift figures. Use it from one event loop."""

    def __init__(self, classifier: Classifier, max_pending: int | None) -> None:
        self.classifier = classifier
        self.queue = AsyncClassifier(classifier, max_pending=max_pending)
        self.drift = DriftMonitor(classifier.bundle.baseline)
        self._testing: asyncio.Task[None] | None = None
        self._succeeded_at = self._tested_at = time.monotonic()
        self._faulty = False

    async def predict(self, image: bytes, caption: str | None) -> Prediction:
        try:
            inference = await self.queue.infer(image, caption)
            self.drift.observe(inference)
            prediction = unless_failed(inference.prediction)
        except (InputError, OverloadedError):
            raise
        except Exception as error:
            self._failed(error)
            raise
        self._faulty, self._succeeded_at = False, time.monotonic()
        return prediction

    async def test(self) -> None:
        """Score a sample meme with its caption and without. They queue like requests, but are never refused."""
        for pair in sample_pairs():
            with suppress(InputError):  # OCR is optional.
                unless_failed((await asyncio.wrap_future(self.classifier.submit(*pair))).prediction)
        self._faulty, self._succeeded_at = False, time.monotonic()

    async def is_ready(self) -> bool:
        """Judge the model by its latest answers, and test it when those are old or the last one was a fault.

        A load balancer sends no memes to a server that is not ready, so only such a test can bring the server back. It
        also keeps a fault that one odd meme caused from taking a healthy server out of service.
        """
        if self._faulty or time.monotonic() - self._succeeded_at > FRESH_SECONDS:
            if self._testing is None:
                self._testing, self._tested_at = asyncio.create_task(self._run_test()), time.monotonic()
            await asyncio.wait([self._testing], timeout=_PATIENCE_SECONDS)
        waited = time.monotonic() - max(self._tested_at, self._succeeded_at) if self._testing else 0
        return not self._faulty and waited < STALL_SECONDS

    async def drain(self) -> None:
        """Wait for the memes that were accepted, and for a health check's test."""
        await self.queue.aclose()
        if self._testing:
            await self._testing

    async def _run_test(self) -> None:
        try:
            await self.test()
        except Exception as error:
            self._failed(error)
        self._testing = None

    def _failed(self, error: Exception) -> None:
        if not self._faulty:  # A broken device fails every request in the same way, and one line says that.
            log.warning("The model failed: %s", describe_fault(error))
        self._faulty = True
