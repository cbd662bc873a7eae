"""Turning each kind of failure into an HTTP answer."""

import traceback
from collections.abc import Mapping

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from hcedge.errors import HcedgeError, InputError, OutOfMemoryError, OverloadedError
from hcedge.host.progress import log

CAUSES = {
    400: "The body is not valid multipart, or is cut off.",
    401: "The bearer token is missing or wrong.",
    403: "The server has no token or no file of known memes.",
    404: "No known meme has this id.",
    413: "The upload is too large.",
    415: "The body is not multipart/form-data.",
    422: "The meme cannot be scored, or a part or parameter is wrong.",
    500: "The server failed. The request is not at fault.",
    503: "The server is overloaded or out of memory. Send the request again after Retry-After seconds.",
}
_RETRY = {"Retry-After": "1"}
_CLIENT_GONE = 499  # nginx's status for a client that hung up. Only the metrics see it.


class Refusal(Struct):
    error: str
    model: str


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
    if not isinstance(error, HcedgeError):
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.warning("A request failed with %s:\n%s", describe_fault(error), frames)
    return answer(500, describe_fault(error))


def describe_fault(error: Exception) -> str:
    """Describe a fault without quoting a request. Another library's message could hold a caption, so it is left out."""
    return str(error) if isinstance(error, HcedgeError) else f"an unexpected {type(error).__name__}"
