"""hcedge's own routes for scoring and monitoring."""

from typing import Annotated, Literal, TypeVar

import prometheus_client
from msgspec import Meta, Struct
from starlette.responses import Response

from hcedge.inference.memes import Upload
from hcedge.inference.prediction import Prediction
from hcedge.serving.bodies import typed
from hcedge.serving.calls import Call, Route, caption_in, respond
from hcedge.serving.refusals import RequestError
from hcedge.version import __version__


class Fields(Struct, kw_only=True, forbid_unknown_fields=True):
    """What may come with an image. A misspelt field is refused, because what it asks for would be ignored."""

    text: Annotated[str | None, Meta(description="The meme's own lettering. If it is empty, OCR reads it.")] = None
    ocr: Annotated[bool, Meta(description="With false, a meme without `text` counts as having no lettering.")] = True
    id: Annotated[Annotated[str, Meta(max_length=4096)] | int | None, Meta(description="Your name for the meme.")] = (
        None
    )


class Scoring(Fields):
    flagged_status: Annotated[
        Annotated[int, Meta(ge=400, le=499)] | None,
        Meta(description="The status of the answer if the meme is flagged."),
    ] = None


class Health(Struct):
    status: Literal["ready", "broken"]
    code: Annotated[str | None, Meta(description="The kind of fault, if the server is broken.")]
    model: str
    backbone: str
    variant: str
    device: str
    precision: str
    thresholds: Annotated[dict[str, float], Meta(description="For each output, the score from which it is flagged.")]
    threshold_note: Annotated[str | None, Meta(description="Set if the bundle's figures were taken at others.")]
    version: str


_Fields = TypeVar("_Fields", bound=Fields)


async def receive(call: Call, kind: type[_Fields]) -> tuple[bytes, str | None, _Fields]:
    """Return the image, its caption and its fields, from a form, from JSON, or from a body that is the file itself."""
    given: list[tuple[str, object]] = list(call.request.query_params.multi_items())
    call.id = call.request.query_params.get("id")
    media = call.request.headers.get("content-type", "").partition(";")[0].strip().lower()
    image: bytes | str
    if media == "multipart/form-data":
        image, parts = await call.body.form()
        given += parts
    elif media == "application/json":
        named = call.body.parse(await call.body.read(in_base64=True), dict[str, str | int | bool | None])
        given += [field for field in named.items() if field[0] != "image"]
        if not isinstance(encoded := named.get("image"), str):
            raise RequestError(422, "send the field `image`, with the file in base64")
        image = encoded
    elif media.startswith(("image/", "video/")) or media in ("application/octet-stream", ""):
        image = await call.body.read()
    else:
        raise RequestError(415, "send multipart/form-data, application/json, or the file with a type such as image/png")
    fields = typed(given, kind)
    call.id = fields.id
    file = call.body.file_in(image) if isinstance(image, str) else image
    return file, caption_in(fields.text, ocr=fields.ocr), fields


async def predict(call: Call) -> Response:
    """Score one meme."""
    image, caption, fields = await receive(call, Scoring)
    (prediction,) = await call.score([Upload(image, caption)])
    answer = ({} if fields.id is None else {"id": fields.id}) | prediction.to_dict()
    return respond(answer, fields.flagged_status if prediction.label and fields.flagged_status else 200)


async def health(call: Call) -> Response:
    """Say which model is serving, and whether it works."""
    classifier = call.service.model.classifier
    fault = await call.service.model.fault()
    answer = Health(
        status="broken" if fault else "ready",
        code=fault,
        model=classifier.identity,
        backbone=classifier.bundle.model.backbone,
        variant=classifier.variant,
        device=classifier.device,
        precision=classifier.precision,
        thresholds={output.name: output.threshold for output in classifier.outputs},
        threshold_note=classifier.threshold_note,
        version=__version__,
    )
    return respond(answer, 503 if fault else 200)


async def metrics(call: Call) -> Response:
    """Give the metrics in Prometheus's text format."""
    return Response(prometheus_client.generate_latest(call.metrics.registry), media_type="text/plain; version=0.0.4")


ROUTES = [
    Route("POST", "/v1/predict", predict, {200: Prediction, "4XX": Prediction}, query=Scoring, body="upload"),
    Route("GET", "/health", health, {200: Health, 503: Health}, "anyone"),
    Route("GET", "/metrics", metrics, {200: str}),
]
