"""The routes."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

import numpy as np
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hcedge.errors import InputError, OverloadedError
from hcedge.inference.asynchronous import MAX_PENDING, AsyncClassifier
from hcedge.inference.classifier import Classifier
from hcedge.inference.prediction import Prediction
from hcedge.serving import schema
from hcedge.serving.metrics import Metrics
from hcedge.serving.uploads import Uploads
from hcedge.version import __version__


def create_app(classifier: Classifier, *, token: str | None = None, max_pending: int = MAX_PENDING) -> FastAPI:
    """The service as an ASGI app, which starts once the model is warm. With a token, only /health is open."""
    front, uploads = AsyncClassifier(classifier, max_pending=max_pending), Uploads(classifier.preprocessor.limits)
    metrics, state = Metrics(front, uploads), _describe(classifier)
    secured: dict[str, Any] = {"security": [{"token": []}]} if token else {}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with front:
            await _warm_up(front, classifier)
            yield

    # The documentation pages would load scripts from another site.
    app = FastAPI(title="hcedge", version=__version__, lifespan=lifespan, openapi_url=None)
    app.add_exception_handler(HTTPException, lambda _, error: _refusal(error))

    def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if token and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())):
            raise HTTPException(401, "send the header `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"})

    @app.post(
        "/v1/predict",
        responses={200: schema.prediction_response(), **schema.REFUSALS},
        openapi_extra={"requestBody": schema.MEME, **secured},
    )
    async def predict(request: Request) -> Response:
        """Score one meme."""
        try:
            authorise(request)
            front.check_room()  # before the body is read, so that a refusal costs next to nothing
            async with uploads.receive(request) as pair:
                with metrics.seconds.time():
                    result = await _while_connected(request, front.predict(*pair))
        except (HTTPException, InputError, OverloadedError, ClientDisconnect) as error:
            response = _refusal(error)
        except Exception:
            metrics.requests.labels(500).inc()
            raise
        else:
            metrics.scores.observe(result.score)
            metrics.flagged.inc(result.label)
            response = JSONResponse(result.to_dict())
        metrics.requests.labels(response.status_code).inc()
        return response

    @app.get("/health")
    async def health() -> schema.Health:
        """What is being served."""
        return state

    @app.get("/metrics", response_class=Response, responses=schema.METRICS, openapi_extra=secured)
    async def prometheus(request: Request) -> Response:
        """Metrics in Prometheus's text format."""
        authorise(request)
        return PlainTextResponse(
            prometheus_client.generate_latest(metrics.registry), media_type="text/plain; version=0.0.4"
        )

    @app.get("/openapi.json", include_in_schema=False)
    async def description(request: Request) -> Response:
        authorise(request)
        document = app.openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return JSONResponse(document)

    return app


def _describe(classifier: Classifier) -> schema.Health:
    return schema.Health(
        status="ready",
        bundle=classifier.identity,
        backbone=classifier.bundle.model.backbone,
        variant=classifier.variant,
        device=classifier.device,
        precision=classifier.precision,
        version=__version__,
    )


async def _warm_up(front: AsyncClassifier, classifier: Classifier) -> None:
    blank = np.zeros((64, 64, 3), np.uint8)
    for caption in ("", None):
        with suppress(InputError):  # OCR is optional
            await front.predict(blank, caption)
    await asyncio.to_thread(classifier.backend.single_threaded)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Prediction]) -> Prediction:
    """A client that gives up frees its place in the queue. After the body, the only message is that it has gone."""
    result, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((result, gone), return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        gone.cancel()


def _refusal(error: Exception) -> Response:
    match error:
        case HTTPException():
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        case OverloadedError():
            return JSONResponse({"error": str(error)}, 503, {"Retry-After": "1"})
        case ClientDisconnect():
            return Response(status_code=499)  # nginx's code for it, which only the metrics see
    return JSONResponse({"error": str(error)}, 422)
