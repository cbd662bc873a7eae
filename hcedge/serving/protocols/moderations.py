"""OpenAI's moderation API. The model judges only hate, so the answer leaves out every other category."""

import uuid
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hcedge.inference.memes import Upload
from hcedge.serving.calls import Call, Route
from hcedge.serving.refusals import Refusal, RequestError

_Hate = Literal["hate"]


class ImageUrl(Struct):
    url: Annotated[str, Meta(description="A data: URL. The server fetches no other.")]


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl


class TextPart(Struct, tag="text"):
    text: Annotated[str, Meta(description="It is scored with each image, beside the lettering that OCR reads.")]


class ModerationRequest(Struct):
    input: str | list[str | ImagePart | TextPart]
    model: Annotated[str | None, Meta(description="It is ignored, since a server has one model.")] = None


class Moderation(Struct):
    flagged: bool
    categories: dict[_Hate, bool]
    category_scores: dict[_Hate, float]
    category_applied_input_types: dict[_Hate, list[Literal["image", "text"]]]
    predictions: Annotated[list[dict[str, Any]], Meta(description="For each image, what /v1/predict would answer.")]


class Moderations(Struct):
    id: str
    model: str
    results: list[Moderation]


class Failure(Struct, omit_defaults=True):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: None
    code: str
    picture_score: float | None = None


class ModerationRefusal(Struct):
    error: Failure
    code: str
    model: str


async def moderate(call: Call) -> Moderations:
    """Judge one post, which is its images with any text beside them. Its score is that of its highest image."""
    given = call.body.parse(await call.body.read(in_base64=True), ModerationRequest).input
    parts = [given] if isinstance(given, str) else given
    urls = [part.image_url.url for part in parts if isinstance(part, ImagePart)]
    if not urls:
        raise RequestError(422, "this model judges memes, and cannot judge text alone: add a part of type image_url")
    written = (part if isinstance(part, str) else part.text for part in parts if not isinstance(part, ImagePart))
    texts = list(dict.fromkeys(text for text in written if text.strip()))
    call.body.limits.check(caption_characters=sum(map(len, texts)), views=len(texts))
    predictions = await call.score([Upload(call.body.file_in(url), None, texts) for url in urls])
    flagged = any(prediction.label for prediction in predictions)
    result = Moderation(
        flagged=flagged,
        categories={"hate": flagged},
        category_scores={"hate": max(prediction.score for prediction in predictions)},
        category_applied_input_types={"hate": ["image", "text"] if texts else ["image"]},
        predictions=[prediction.to_dict() for prediction in predictions],
    )
    return Moderations(f"modr-{uuid.uuid4().hex}", predictions[0].model, [result])


def _reword(status: int, refusal: Refusal) -> ModerationRefusal:
    kind: Literal["invalid_request_error", "server_error"] = "invalid_request_error" if status < 500 else "server_error"
    failure = Failure(refusal.error, kind, None, refusal.code, refusal.picture_score)
    return ModerationRefusal(failure, refusal.code, refusal.model)


ROUTES = [Route("POST", "/v1/moderations", moderate, {200: Moderations}, body=ModerationRequest, reword=_reword)]
