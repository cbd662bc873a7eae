"""The routes through which moderators record and audit their decisions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hcedge.inference.classifier import Classifier
from hcedge.inference.known import Event
from hcedge.serving.bodies import typed
from hcedge.serving.calls import Call, Route
from hcedge.serving.protocols.native import Fields, receive
from hcedge.serving.refusals import RequestError


class Decision(Fields, kw_only=True):
    label: Annotated[Literal[0, 1], Meta(description="1 blocks the meme, and 0 allows it.")]
    moderator: str | None = None
    reason: str | None = None
    source: Annotated[str | None, Meta(description="Where the meme came from. It is stored, and never opened.")] = None


class Retraction(Struct, forbid_unknown_fields=True):
    id: str
    moderator: str | None = None
    reason: str | None = None


class Paging(Struct, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, le=2**53, description="Give only the lines with a higher `number`.")] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class Page(Struct):
    history: list[Event]
    next: Annotated[int | None, Meta(description="The next page's `after`, or null if this is the last page.")]
    digest: Annotated[str, Meta(description="A hash of all decisions in force, which is equal on replicas that agree.")]
    model: str


class Forgotten(Struct):
    id: str
    model: str


class Remembered(Forgotten):
    label: Literal[0, 1]


async def remember(call: Call) -> Remembered:
    """Block or allow a meme and its copies, from the next request on. By default, its id is a hash of the meme."""
    image, caption, decision = await receive(call, Decision)
    notes = {"moderator": decision.moderator, "reason": decision.reason, "source": decision.source}
    stored, model = await call.service.with_known(
        lambda classifier: classifier.remember(image, caption, label=decision.label, id=decision.id, **notes)
    )
    return Remembered(stored, model, decision.label)


async def forget(call: Call) -> Forgotten:
    """Take back the decision about a known meme."""
    asked = typed(call.request.query_params.multi_items(), Retraction)
    forgotten, model = await call.service.with_known(
        lambda classifier: classifier.forget(asked.id, moderator=asked.moderator, reason=asked.reason)
    )
    if not forgotten:
        raise RequestError(404, "no known meme has this id")
    return Forgotten(forgotten[0], model)


async def history(call: Call) -> Page:
    """List the decisions, oldest first. One that was forgotten keeps its line, without its content."""
    asked = typed(call.request.query_params.multi_items(), Paging)

    def read(classifier: Classifier) -> tuple[list[Event], str]:
        known = classifier.require_known()
        return known.listing(asked.after, asked.limit + 1), known.digest()

    (events, digest), model = await call.service.with_known(read)
    page = events[: asked.limit]
    return Page(page, page[-1].number if len(events) > len(page) else None, digest, model)


ROUTES = [
    Route("GET", "/v1/known", history, {200: Page}, "moderator", Paging),
    Route("POST", "/v1/known", remember, {200: Remembered}, "moderator", Decision, "upload"),
    Route("DELETE", "/v1/known", forget, {200: Forgotten}, "moderator", Retraction),
]
