"""One loaded model, and whether it still works."""

import asyncio
import io
import time
from collections.abc import Sequence
from contextlib import suppress

from PIL import Image

from hcedge.errors import HcedgeError, InferenceError, InputError, MissingExtraError, OverloadedError
from hcedge.evaluation.drift import DriftMonitor
from hcedge.host.progress import log
from hcedge.inference.asynchronous import AsyncClassifier
from hcedge.inference.classifier import Classifier
from hcedge.inference.memes import sample_pairs
from hcedge.inference.prediction import Prediction, unless_failed
from hcedge.inputs.images import ImageSource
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
        self._is_suspect = False
        """Whether a request has met a fault since the last test began."""
        self._fault: str | None = None

    async def predict(
        self, image: ImageSource, caption: str | None, further_captions: Sequence[str] = ()
    ) -> Prediction:
        try:
            inference = await self.queue.infer(image, caption, further_captions)
            self.drift.observe(inference)
            prediction = unless_failed(inference.prediction)
        except (InputError, MissingExtraError, OverloadedError):
            raise
        except Exception as error:
            if not (self._is_suspect or self._fault):  # A broken device fails every request, and one line says that.
                log.warning("The model failed: %s", describe_fault(error))
            self._is_suspect = True
            raise
        self._succeeded_at = time.monotonic()
        return prediction

    async def test(self) -> None:
        """Score a sample file with its caption and without. They queue like requests, but are never refused."""
        for image, caption in sample_pairs():
            assert isinstance(image, Image.Image)
            image.save(file := io.BytesIO(), "JPEG")
            with suppress(InputError):  # OCR is optional.
                unless_failed((await asyncio.wrap_future(self.classifier.submit(file.getvalue(), caption))).prediction)
        self._succeeded_at = time.monotonic()

    async def fault(self) -> str | None:
        """Return the code of what keeps the model from working, or None if it works.

        Only a test decides that, and a request's fault merely calls for one. So one odd upload cannot take a healthy
        server out of service, and a broken server comes back although a load balancer sends it no memes.
        """
        if self._testing is None:
            self._testing, self._tested_at = asyncio.create_task(self._check()), time.monotonic()
        await asyncio.wait([self._testing], timeout=_PATIENCE_SECONDS)
        stalled = self._testing and time.monotonic() - max(self._tested_at, self._succeeded_at) > STALL_SECONDS
        return InferenceError.code if stalled else self._fault

    async def drain(self) -> None:
        """Wait for the memes that were accepted, and for a health check's test."""
        await self.queue.aclose()
        if self._testing:
            await self._testing

    async def _check(self) -> None:
        is_due = self._is_suspect or self._fault or time.monotonic() - self._succeeded_at > FRESH_SECONDS
        self._is_suspect = False
        try:
            if self.classifier.known is not None:
                await asyncio.to_thread(self.classifier.known.check)
            if is_due:
                await self.test()
        except Exception as error:
            if not self._fault:
                log.warning("The server is out of service: %s", describe_fault(error))
            self._fault = error.code if isinstance(error, HcedgeError) else InferenceError.code
        else:
            if self._fault:
                log.info("The server works again")
            self._fault = None
        self._testing = None
