"""What a protocol's adapter is made of: its routes, and the call through which each reaches the model."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect, Request

from hcedge.inference.prediction import Prediction
from hcedge.serving.metrics import Metrics
from hcedge.serving.service import Service
from hcedge.serving.uploads import Body


@dataclass(frozen=True)
class Call:
    """One request that has passed the token's check."""

    request: Request
    body: Body
    service: Service
    metrics: Metrics

    async def score(self, image: bytes, caption: str | None) -> Prediction:
        """Score a meme. If the client hangs up first, the meme gives up its place in the queue."""

        async def predict() -> Prediction:
            return await self.service.model.predict(image, caption)  # A reload may have closed an earlier model.

        result = asyncio.create_task(predict())
        gone = asyncio.ensure_future(self.request.receive())  # After the body, this is the only possible message.
        with self.metrics.seconds.time():
            await asyncio.wait((result, gone), return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        if result.cancel():
            raise ClientDisconnect
        self.metrics.observe(result.result())
        return result.result()


@dataclass(frozen=True)
class Route:
    """One route, for the router and for the OpenAPI description alike."""

    method: str
    path: str
    handle: Callable[[Call], Awaitable[Any]]
    """Returns a `Response`, or else what to send as JSON. Its docstring is the route's description."""
    answers: Mapping[int, Any]
    """The type of the answer for each status that is not a refusal. `str` stands for plain text."""
    refusals: tuple[int, ...] = ()
    request: Mapping[str, Any] = field(default_factory=dict)
    """OpenAPI's `requestBody` and `parameters`."""
    public: bool = False
    writes: bool = False
    counter: str | None = None
    """Which of `Metrics.statuses` counts the calls."""
