"""Turning each kind of failure into an HTTP answer."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from hcedge.errors import InputError, OutOfMemoryError, OverloadedError
from hcedge.serving.health import describe_fault

_RETRY = {"Retry-After": "1"}
_CLIENT_GONE = 499  # nginx's status for a client that hung up. Only the metrics see it.


def refusal(error: Exception, model: str) -> Response:
    """A 4xx says that the request is at fault, and a 5xx that we are, so that the same request may succeed later."""

    def answer(status: int, cause: str, headers: Mapping[str, str] | None = None) -> Response:
        return JSONResponse({"error": cause, "model": model}, status, headers)

    match error:
        case HTTPException():
            return answer(error.status_code, error.detail, error.headers)
        case ClientDisconnect():
            return Response(status_code=_CLIENT_GONE)
        case InputError():
            return answer(422, str(error))
        case OverloadedError() | OutOfMemoryError():
            return answer(503, str(error), _RETRY)
        case MemoryError():
            return answer(503, "the server ran out of memory", _RETRY)
    return answer(500, describe_fault(error))
