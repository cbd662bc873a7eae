"""What a protocol's adapter is made of: its routes, and the call through which each reaches the model."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from hcedge.errors import OverloadedError
from hcedge.inference.memes import Upload
from hcedge.inference.prediction import Prediction
from hcedge.serving.bodies import Body
from hcedge.serving.metrics import Metrics
from hcedge.serving.refusals import Refusal, RequestError
from hcedge.serving.service import Service
from hcedge.serving.tokens import Access


@dataclass
class Call:
    """One request, with what it may use."""

    request: Request
    body: Body
    service: Service
    metrics: Metrics
    id: str | int | None = None
    """The caller's name for the request, which a refusal repeats."""
    failed: int | None = None
    """The place of the meme that failed, if there were several."""

    async def score(self, memes: Sequence[Upload]) -> list[Prediction]:
        """Score every meme, or raise the first failure. A client that hangs up gives up its places in the queue."""
        self.check_room(len(memes))

        async def predict(meme: Upload) -> Prediction:
            return await self.service.model.predict(*meme)  # A reload may have closed an earlier model.

        tasks = [asyncio.create_task(predict(meme)) for meme in memes]
        gone = asyncio.ensure_future(self.request.receive())  # After the body, this is the only possible message.
        try:
            with self.metrics.seconds.time():
                for place, task in enumerate(tasks):
                    await asyncio.wait((task, gone), return_when=asyncio.FIRST_COMPLETED)
                    if not task.done():
                        raise ClientDisconnect
                    if error := task.exception():
                        self.failed = place if len(tasks) > 1 else None
                        raise error
        finally:
            for waiting in (*tasks, gone):
                waiting.cancel()
        predictions = [task.result() for task in tasks]
        for prediction in predictions:
            self.metrics.observe(prediction)
        return predictions

    def check_room(self, memes: int = 1) -> None:
        queue = self.service.model.queue
        if memes > queue.max_pending:  # To send it again would never help.
            raise RequestError(413, f"{memes} images in one request are past the limit of {queue.max_pending}")
        if queue.pending + memes > queue.max_pending:
            raise OverloadedError(f"the queue is full: {queue.pending} memes are waiting already")


def _as_it_is(_: int, refusal: Refusal) -> Refusal:
    return refusal


@dataclass(frozen=True)
class Route:
    """One route, for the router and for the OpenAPI description alike."""

    method: str
    path: str
    handle: Callable[[Call], Awaitable[Any]]
    """Returns a `Response`, or else what to send as JSON. Its docstring is the route's description."""
    answers: Mapping[int | str, Any]
    """The type of the answer for each status, or range such as "4XX", that is not a refusal. `str` is plain text."""
    access: Access = "client"
    query: type[msgspec.Struct] | None = None
    body: type[msgspec.Struct] | Literal["upload"] | None = None
    """The type of a JSON body. An upload is an image in any of its forms, and may hold the query's fields."""
    binary: bool = False
    """Whether bytes may follow the JSON, in the request and in the answer."""
    reword: Callable[[int, Refusal], Any] = _as_it_is
    """Takes a refusal with its status, and gives the form that the protocol's clients read, which it must annotate."""

    @property
    def scores(self) -> bool:
        return self.access == "client" and self.body is not None


def caption_in(text: str | None, *, ocr: bool) -> str | None:
    """Many clients send the field even when they have no caption, so only `ocr` can say that there is no lettering."""
    if text and not text.isspace():
        return text
    return None if ocr else ""


def to_json(answer: Any) -> bytes:
    """An id that is sent back may hold half of a surrogate pair, which only an escape can spell."""
    text = json.dumps(msgspec.to_builtins(answer), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def respond(answer: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(answer), status, headers, "application/json")
