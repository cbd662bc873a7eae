"""Whose fault a failure is, and what the client is told of it."""

import traceback
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from hcedge.errors import HcedgeError, InputError, KnownError, MissingExtraError, OutOfMemoryError, OverloadedError
from hcedge.host.progress import log

CAUSES = {
    400: "The body is malformed or cut off.",
    401: "The token is missing or wrong.",
    403: "This token or this server does not allow the route.",
    404: "There is no such route, or no known meme has this id.",
    413: "The request is too large.",
    415: "The route does not take this Content-Type or Content-Encoding.",
    422: "The meme cannot be scored, or a field is wrong.",
    500: "The server failed. The request is not at fault.",
    501: "The server lacks the optional software that this meme needs.",
    503: "The server is overloaded or out of memory. Send the request again after Retry-After seconds.",
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

_CODES = {401: "unauthorised", 403: "forbidden", 404: "not_found", 413: "past_limit"}
_NEEDS_SOFTWARE = ("missing_extra", "no_caption")  # A meme lacks a caption only if no OCR is installed to read one.


class RequestError(HcedgeError):
    """A request is refused for its form or its token, before any meme is looked at."""

    def __init__(self, status: int, fault: str, *, remedy: str | None = None) -> None:
        super().__init__(fault, code=_CODES.get(status), remedy=remedy)
        self.status = status


class Refusal(Struct, omit_defaults=True):
    """A meme that was refused has no score, and must not be treated as benign."""

    error: str
    code: Annotated[str, Meta(description="A stable name for the kind of failure.")]
    model: str
    id: Annotated[str | int | None, Meta(description="The request's own, if it was read before the refusal.")] = None
    picture_score: Annotated[float | None, Meta(description="For unread text, the score of the picture alone.")] = None


def judge(error: Exception, model: str, advise: Callable[[str], None]) -> tuple[int, Refusal]:
    """A 4xx says that the request is at fault, and a 5xx that we are. Any remedy goes to `advise`, for the operator."""
    if isinstance(error, MemoryError):
        error = OutOfMemoryError("the server ran out of memory")
    if not isinstance(error, HcedgeError):
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.warning("A request failed with %s:\n%s", describe_fault(error), frames)
        return 500, Refusal(describe_fault(error), "server_fault", model)
    status, fault, remedy = 500, error.fault, error.remedy
    match error:
        case RequestError():
            status = error.status
        case MissingExtraError():  # This message and the next name the server's own commands and paths.
            status, fault, remedy = 501, "the server lacks the software that this meme needs", str(error)
        case KnownError():
            fault, remedy = "the server cannot use its file of known memes", str(error)
        case InputError():
            status = 501 if error.code in _NEEDS_SOFTWARE else 422
        case OverloadedError() | OutOfMemoryError():
            status = 503
    if remedy:
        advise(f"A request was refused with {error.code}: {remedy}")
    return status, Refusal(fault, error.code, model, picture_score=getattr(error, "picture_score", None))


def describe_fault(error: Exception) -> str:
    """Describe a fault without quoting a request. Another library's message could hold a caption, so it is left out."""
    return str(error) if isinstance(error, HcedgeError) else f"an unexpected {type(error).__name__}"
