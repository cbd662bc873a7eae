"""The service's routes."""

import asyncio
import re
import secrets
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.telemetry import TelemetryConfig
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hcedge.errors import HcedgeError
from hcedge.host.progress import log
from hcedge.inference.classifier import Classifier
from hcedge.inference.prediction import Prediction
from hcedge.serving import schema
from hcedge.serving.answers import refusal
from hcedge.serving.health import describe_fault
from hcedge.serving.metrics import Metrics
from hcedge.serving.models import Service
from hcedge.serving.uploads import Upload, Uploads
from hcedge.version import __version__

# FastAPI's OpenTelemetry records each request's query string, in which a careless client may put a caption.
_NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_app(classifier: Classifier, *, token: str | None = None, max_pending: int | None = None) -> FastAPI:
    """Return the service as an ASGI app, which starts once the model is warm. The caller closes the classifier.

    Args:
        token: The bearer token that every route but /health asks for. With None, anyone may score memes and nobody may
            change the known ones. An empty token raises `ValueError`, because it is usually a variable left unset.
        max_pending: As in `AsyncClassifier`. A request past it gets a 503.
    """
    return app_for(Service(classifier, max_pending), token)


def check_token(token: str | None) -> None:
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("the token must be one word of ASCII, and not empty")


def app_for(service: Service, token: str | None) -> FastAPI:
    check_token(token)
    routes = _Routes(service, token)
    secured: dict[str, Any] = {} if token is None else {"security": [{"token": []}]}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            await service.warm_up()
            yield
        finally:
            await service.aclose()

    # FastAPI's documentation pages would load scripts from another site, so `openapi_url` turns them off.
    app = FastAPI(title="hcedge", version=__version__, lifespan=lifespan, openapi_url=None, telemetry=_NO_TELEMETRY)
    app.add_exception_handler(HTTPException, lambda _, error: refusal(error, service.model.classifier.identity))
    app.post("/v1/predict", responses=schema.PREDICTED, openapi_extra=schema.MEME | secured)(routes.predict)
    app.post("/v1/known", responses=schema.REMEMBERED, openapi_extra=schema.DECISION | secured)(routes.remember)
    app.delete("/v1/known", responses=schema.FORGOTTEN, openapi_extra=schema.KNOWN_ID | secured)(routes.forget)
    app.get("/health", responses=schema.HEALTH)(routes.health)
    app.get("/metrics", response_class=Response, responses=schema.METRICS, openapi_extra=secured)(routes.prometheus)
    app.get("/openapi.json", include_in_schema=False)(routes.description)
    return app


class _Routes:
    """The routes' handlers. The docstrings of the public ones appear in the OpenAPI description."""

    def __init__(self, service: Service, token: str | None) -> None:
        self._service, self._token = service, token
        self._uploads = Uploads(service.model.classifier.preprocessor.limits)
        self._metrics = Metrics(service, self._uploads)

    async def predict(self, request: Request) -> Response:
        """Score one meme."""
        return await self._answer(request, self._predict, self._metrics.requests)

    async def remember(self, request: Request) -> Response:
        """Block or allow a meme and its copies, from the next request on."""
        return await self._answer(request, self._remember, self._metrics.decisions)

    async def forget(self, request: Request) -> Response:
        """Take back the decision about a known meme."""
        return await self._answer(request, self._forget, self._metrics.decisions)

    async def health(self) -> Response:
        """Say which model is serving, and whether it works."""
        model = self._service.model
        ready = await model.watchdog.is_ready()
        return JSONResponse(schema.Health.describe(model.classifier, ready=ready).model_dump(), 200 if ready else 503)

    async def prometheus(self, request: Request) -> Response:
        """Give the metrics in Prometheus's text format."""
        self._authorise(request)
        page = prometheus_client.generate_latest(self._metrics.registry)
        return PlainTextResponse(page, media_type="text/plain; version=0.0.4")

    async def description(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse(schema.completed(request.app.openapi()))

    async def _answer(
        self,
        request: Request,
        handle: Callable[[Request], Awaitable[dict[str, Any]]],
        statuses: prometheus_client.Counter,
    ) -> Response:
        response: Response
        try:
            self._authorise(request)
            response = JSONResponse(await handle(request))
        except Exception as error:
            response = refusal(error, self._service.model.classifier.identity)
            if not isinstance(error, HcedgeError | HTTPException | ClientDisconnect):
                frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
                log.warning("A request failed with %s:\n%s", describe_fault(error), frames)
        statuses.labels(response.status_code).inc()
        return response

    def _authorise(self, request: Request) -> None:
        if self._token is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self._token.encode())):
            raise HTTPException(401, "send the header `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"})

    async def _predict(self, request: Request) -> dict[str, Any]:
        self._service.model.queue.check_room()  # Before the body is read, a refusal costs next to nothing.
        async with self._uploads.receive(request, ["text"]) as upload:
            with self._metrics.seconds.time():
                prediction = await _while_connected(request, self._score(upload))
        self._metrics.observe(prediction)
        return prediction.to_dict()

    async def _score(self, upload: Upload) -> Prediction:
        """The model is looked up only when this starts to run, because a reload may have closed an earlier one."""
        return await self._service.model.predict(upload.image, upload.fields.get("text"))

    async def _remember(self, request: Request) -> dict[str, Any]:
        self._check_writable()
        async with self._uploads.receive(request, ["text", "label", "id"]) as upload:
            if upload.fields.get("label") not in ("0", "1"):
                raise HTTPException(422, "send the field `label`: 1 blocks the meme, and 0 allows it")
            caption, label, name = upload.fields.get("text"), int(upload.fields["label"]), upload.fields.get("id")
            stored, model = await self._service.write(
                lambda classifier: classifier.remember(upload.image, caption, label=label, id=name)
            )
        return {"id": stored, "label": label, "model": model}

    async def _forget(self, request: Request) -> dict[str, Any]:
        self._check_writable()
        if len(ids := request.query_params.getlist("id")) != 1:
            raise HTTPException(422, "name one known meme, as in /v1/known?id=ID")
        forgotten, model = await self._service.write(lambda classifier: classifier.forget(*ids))
        if not forgotten:
            raise HTTPException(404, "no known meme has this id")
        return {"id": forgotten[0], "model": model}

    def _check_writable(self) -> None:
        if self._token is None:
            raise HTTPException(403, "known memes cannot be changed, because this server has no token")
        if self._service.model.classifier.known is None:
            raise HTTPException(403, "known memes cannot be changed, because this server has no --known FILE")


async def _while_connected(request: Request, work: Coroutine[Any, Any, Prediction]) -> Prediction:
    """Run `work`, and cancel it if the client hangs up, which frees its place in the queue."""
    result = asyncio.ensure_future(work)
    gone = asyncio.ensure_future(request.receive())  # After the body, the only message is that the client has gone.
    try:
        await asyncio.wait((result, gone), return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        gone.cancel()
