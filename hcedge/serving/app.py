"""The ASGI app, and the one handler that every route's requests pass through."""

from contextlib import closing
from functools import lru_cache, partial

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from hcedge.host.progress import log
from hcedge.inference.classifier import Classifier
from hcedge.serving.bodies import Body
from hcedge.serving.calls import Call, Route, respond
from hcedge.serving.metrics import Metrics
from hcedge.serving.openapi import describe
from hcedge.serving.protocols import ROUTES
from hcedge.serving.refusals import HEADERS, RequestError, judge
from hcedge.serving.service import Service
from hcedge.serving.tokens import Tokens

_CLIENT_GONE = 499  # nginx's status for a client that hung up. Only the metrics see it.


def create_app(
    classifier: Classifier,
    *,
    token: str | None = None,
    moderator_token: str | None = None,
    max_pending: int | None = None,
) -> Starlette:
    """Return the service as an ASGI app, which starts once the model is warm. The caller closes the classifier.

    Args:
        token: The token that every route but the health checks asks for. With None, anyone may score memes. An empty
            token raises `ValueError`, because it is usually a variable left unset.
        moderator_token: If this is given, no other token may read or change the known memes. With neither, nobody may.
        max_pending: As in `AsyncClassifier`. A request past it gets a 503.
    """
    tokens = Tokens(token, moderator_token)
    return app_for(Service(classifier, max_pending), tokens)


def app_for(service: Service, tokens: Tokens) -> Starlette:
    metrics, document = Metrics(service), describe(ROUTES, tokens)
    advise_once = lru_cache(log.warning)

    async def answer(route: Route, request: Request) -> Response:
        call = Call(request, Body(request, service), service, metrics)
        try:
            with closing(call.body):
                _admit(route, call, tokens)
                result = await route.handle(call)
            response = result if isinstance(result, Response) else respond(result)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_GONE)
        except Exception as error:
            status, refusal = judge(error, service.model.classifier.identity, advise_once)
            refusal.id = call.id
            if call.failed is not None:
                refusal.error = f"image {call.failed} (counted from 0): {refusal.error}"
            response = respond(route.reword(status, refusal), status, HEADERS.get(status))
        if route.scores or route.access == "moderator":
            (metrics.requests if route.scores else metrics.decisions).labels(response.status_code).inc()
        return response

    async def unrouted(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        wrong = RequestError(error.status_code, "there is no such route, method or model: see /openapi.json")
        status, refusal = judge(wrong, service.model.classifier.identity, advise_once)
        return respond(refusal, status, error.headers)

    async def description(_: Call) -> Response:
        return respond(document)

    routes = [*ROUTES, Route("GET", "/openapi.json", description, {})]
    return Starlette(
        routes=[routing.Route(route.path, partial(answer, route), methods=[route.method]) for route in routes],
        exception_handlers={HTTPException: unrouted},
        lifespan=lambda _: service.running(),
    )


def _admit(route: Route, call: Call, tokens: Tokens) -> None:
    """Make the checks that need no body. Before that is read, a refusal costs next to nothing."""
    tokens.check(route.access, call.request.headers.get("authorization", ""))
    if route.access == "moderator" and call.service.model.classifier.known is None:
        raise RequestError(403, "this server keeps no known memes", remedy="Start the server with --known FILE")
    if route.scores:
        call.check_room()
