"""The model that a server runs, and replacing it while requests keep coming."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from hcedge.errors import DeviceError, OverloadedError
from hcedge.host.progress import log
from hcedge.inference.classifier import Classifier
from hcedge.serving.memory import release_freed_memory
from hcedge.serving.model import ServedModel

_Result = TypeVar("_Result")


class Service:
    """Holds the model that takes new requests. A request that has started finishes on the model that it started on."""

    def __init__(self, classifier: Classifier, max_pending: int | None = None) -> None:
        self.model = ServedModel(classifier, max_pending)
        self.reloads = self.failed_reloads = 0
        self.upload_bytes = 0
        """What the bodies of the requests under way hold together."""
        self._max_pending = max_pending
        # Decisions are written by one thread, so the one that arrived last wins, also across a reload.
        self._writer = ThreadPoolExecutor(1, "hcedge-known")
        self._writes = 0
        # One thread loads every model, so that each reuses the memory pool of the ones before it.
        self._loader = ThreadPoolExecutor(1, "hcedge-loader")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Warm the model up, and afterwards finish the work that was accepted. The owner closes the classifier."""
        with self._writer, self._loader:
            await self._warm_up(self.model)
            yield
            await self.model.drain()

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

    async def with_known(self, work: Callable[[Classifier], _Result]) -> tuple[_Result, str]:
        """Read or change the known memes. Return the result, and the identity of the model that gave it."""
        if self._writes >= self.model.queue.max_pending:
            raise OverloadedError(f"{self._writes} decisions are waiting already")
        self._writes += 1
        try:
            classifier = self.model.classifier
            return await asyncio.wrap_future(self._writer.submit(work, classifier)), classifier.identity
        except DeviceError as error:
            log.warning("A decision could not be recorded: %s", error)
            raise
        finally:
            self._writes -= 1

    async def _replace(self, load: Callable[[], Classifier]) -> None:
        spare = ServedModel(await self._on_loader(load), self._max_pending)
        try:
            await self._warm_up(spare)
            spare, self.model = self.model, spare
        finally:
            await spare.drain()
            await asyncio.wrap_future(self._writer.submit(spare.classifier.close))  # This comes after its decisions.

    async def _warm_up(self, model: ServedModel) -> None:
        await self._on_loader(model.classifier.warm_up)
        await model.test()

    async def _on_loader(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._loader.submit(work))
