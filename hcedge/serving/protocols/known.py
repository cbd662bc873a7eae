"""The routes through which moderators record and audit their decisions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hcedge.serving.bodies import typed
from hcedge.serving.calls import Call, Route
from hcedge.serving.protocols.native import Fields, receive
from hcedge.serving.refusals import RequestError

_Note = Annotated[str, Meta(max_length=4096)] | None


class Decision(Fields, kw_only=True):
    label: Annotated[Literal[0, 1], Meta(description="1 blocks the meme, and 0 allows it.")]


class Retraction(Struct, forbid_unknown_fields=True):
    id: str


class Forgotten(Struct):
    id: str
    model: str


class Remembered(Forgotten):
    label: Literal[0, 1]


async def remember(call: Call) -> Remembered:
    """Block or allow a meme and its copies, from the next request on. By default, its id is a hash of the meme."""
    image, caption, decision = await receive(call, Decision)
    stored, model = await call.service.write(
        lambda classifier: classifier.remember(image, caption, label=decision.label, id=decision.id)
    )
    return Remembered(stored, model, decision.label)


async def forget(call: Call) -> Forgotten:
    """Take back the decision about a known meme."""
    asked = typed(call.request.query_params.multi_items(), Retraction)
    forgotten, model = await call.service.write(lambda classifier: classifier.forget(asked.id))
    if not forgotten:
        raise RequestError(404, "no known meme has this id")
    return Forgotten(forgotten[0], model)


ROUTES = [
    Route("POST", "/v1/known", remember, {200: Remembered}, "moderator", Decision, "upload"),
    Route("DELETE", "/v1/known", forget, {200: Forgotten}, "moderator", Retraction),
]
