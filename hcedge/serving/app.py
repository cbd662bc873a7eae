"""The ASGI app, and the one handler that every route's requests pass through."""

import re
import secrets
from contextlib import closing
from functools import partial

import msgspec
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hcedge.inference.classifier import Classifier
from hcedge.serving.calls import Call, Route
from hcedge.serving.metrics import Metrics
from hcedge.serving.openapi import describe
from hcedge.serving.refusals import refusal
from hcedge.serving.routes import ROUTES
from hcedge.serving.service import Service
from hcedge.serving.uploads import Body


def create_app(classifier: Classifier, *, token: str | None = None, max_pending: int | None = None) -> Starlette:
    """Return the service as an ASGI app, which starts once the model is warm. The caller closes the classifier.

    Args:
        token: The bearer token that every route but /health asks for. With None, anyone may score memes and nobody may
            change the known ones. An empty token raises `ValueError`, because it is usually a variable left unset.
        max_pending: As in `AsyncClassifier`. A request past it gets a 503.
    """
    check_token(token)
    return app_for(Service(classifier, max_pending), token)


def check_token(token: str | None) -> None:
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("the token must be one word of ASCII, and not empty")


def app_for(service: Service, token: str | None) -> Starlette:
    metrics = Metrics(service)

    async def answer(route: Route, request: Request) -> Response:
        try:
            _authorise(route, request, token, service.model.classifier)
            with closing(Body(request, service)) as body:
                result = await route.handle(Call(request, body, service, metrics))
            response = result if isinstance(result, Response) else JSONResponse(msgspec.to_builtins(result))
        except Exception as error:
            response = refuse(request, error)
        if route.counter:
            metrics.statuses[route.counter].labels(response.status_code).inc()
        return response

    def refuse(_: Request, error: Exception) -> Response:
        return refusal(error, service.model.classifier.identity)

    async def description(_: Call) -> Response:
        return JSONResponse(document)

    document = describe(ROUTES, secured=token is not None)
    routes = [*ROUTES, Route("GET", "/openapi.json", description, {})]
    return Starlette(
        routes=[routing.Route(route.path, partial(answer, route), methods=[route.method]) for route in routes],
        exception_handlers={HTTPException: refuse},
        lifespan=lambda _: service.running(),
    )


def _authorise(route: Route, request: Request, token: str | None, classifier: Classifier) -> None:
    if token is not None and not route.public:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())):
            raise HTTPException(401, "send the header `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"})
    if route.writes and (token is None or classifier.known is None):
        raise HTTPException(403, "known memes can be changed only on a server with a token and --known FILE")
