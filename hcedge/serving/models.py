"""The model that a server runs, and replacing it while requests keep coming."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from hcedge.errors import InputError, OverloadedError
from hcedge.evaluation.drift import DriftMonitor
from hcedge.host.progress import log
from hcedge.inference.asynchronous import AsyncClassifier
from hcedge.inference.classifier import Classifier
from hcedge.inference.memes import sample_pairs
from hcedge.inference.prediction import Prediction, unless_failed
from hcedge.serving.health import Watchdog
from hcedge.serving.memory import release_freed_memory

_Result = TypeVar("_Result")


class ServedModel:
    """One loaded classifier with its queue, its health and its drift figures. Use it from one event loop."""

    def __init__(self, classifier: Classifier, max_pending: int | None) -> None:
        self.classifier = classifier
        self.queue = AsyncClassifier(classifier, max_pending=max_pending)
        self.watchdog = Watchdog(self.test)
        self.drift = DriftMonitor(classifier.bundle.baseline)
        self._users = 0
        self._unused = asyncio.Event()

    async def predict(self, image: bytes, caption: str | None) -> Prediction:
        with self.in_use():
            try:
                inference = await self.queue.infer(image, caption)
                self.drift.observe(inference)
                prediction = unless_failed(inference.prediction)
            except (InputError, OverloadedError):
                raise
            except Exception as error:
                self.watchdog.failed(error)
                raise
        self.watchdog.succeeded()
        return prediction

    @contextmanager
    def in_use(self) -> Iterator[Classifier]:
        """Keep `drain` waiting until the block ends."""
        self._users += 1
        try:
            yield self.classifier
        finally:
            self._users -= 1
            self._unused.set()

    async def drain(self) -> None:
        """Wait for the work that was accepted. The classifier can be closed afterwards."""
        while self._users:
            self._unused.clear()
            await self._unused.wait()
        await self.queue.aclose()

    async def test(self) -> None:
        """Score a sample meme with its caption and without. They queue like requests, but are never refused."""
        with self.in_use() as classifier:
            for pair in sample_pairs():
                with suppress(InputError):  # OCR is optional.
                    unless_failed((await asyncio.wrap_future(classifier.submit(*pair))).prediction)


class Service:
    """Holds the model that takes new requests. A request that has started finishes on the model that it started on."""

    def __init__(self, classifier: Classifier, max_pending: int | None = None) -> None:
        self.model = ServedModel(classifier, max_pending)
        self.reloads = self.failed_reloads = 0
        self._max_pending = max_pending
        # Decisions are written by one thread, so the one that arrived last wins, also across a reload.
        self._writer = ThreadPoolExecutor(1, "hcedge-known")
        self._writes = 0
        # One thread loads every model, so that each reuses the memory pool of the ones before it.
        self._loader = ThreadPoolExecutor(1, "hcedge-loader")

    async def warm_up(self) -> None:
        """Load everything that the first requests would otherwise wait for. Raises if the model does not work."""
        await self._warm_up(self.model)

    async def reload(self, load: Callable[[], Classifier]) -> None:
        """Load and warm a new model, swap it in, and close the old one. After any failure the old one keeps serving."""
        failure = None
        try:
            await self._replace(load)
        except Exception as error:
            failure = str(error) or type(error).__name__
        await self._on_loader(release_freed_memory)  # By now nothing refers to the model that is out of service.
        if failure is None:
            self.reloads += 1
            log.info("Reloaded: model %s is serving", self.model.classifier.identity)
        else:
            self.failed_reloads += 1
            log.warning("The reload failed, so model %s keeps serving: %s", self.model.classifier.identity, failure)

    async def write(self, decide: Callable[[Classifier], _Result]) -> tuple[_Result, str]:
        """Make one change to the known memes. Return its result, and the identity of the model that made it."""
        if self._writes >= self.model.queue.max_pending:
            raise OverloadedError(f"{self._writes} decisions are waiting already")
        self._writes += 1
        try:
            with self.model.in_use() as classifier:
                result = await asyncio.get_running_loop().run_in_executor(self._writer, decide, classifier)
                return result, classifier.identity
        finally:
            self._writes -= 1

    async def aclose(self) -> None:
        """Finish the work that was accepted. This leaves the current classifier open for its owner to close."""
        await self.model.drain()
        self._writer.shutdown()
        self._loader.shutdown()

    async def _replace(self, load: Callable[[], Classifier]) -> None:
        spare = ServedModel(await self._on_loader(load), self._max_pending)
        try:
            await self._warm_up(spare)
            spare, self.model = self.model, spare
        finally:
            await spare.drain()
            await self._on_loader(spare.classifier.close)

    async def _warm_up(self, model: ServedModel) -> None:
        await self._on_loader(model.classifier.warm_up)
        await model.test()

    async def _on_loader(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._loader, work)
