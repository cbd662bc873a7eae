"""hcedge's own routes."""

from typing import Annotated, Any, Literal

import msgspec
import prometheus_client
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from hcedge.inference.prediction import Prediction
from hcedge.serving.calls import Call, Route
from hcedge.serving.openapi import form, query
from hcedge.version import __version__


class Health(Struct):
    status: Literal["ready", "broken"]
    model: str
    backbone: str
    variant: str
    device: str
    precision: str
    thresholds: Annotated[dict[str, float], Meta(description="For each output, the score from which it is flagged.")]
    threshold_note: Annotated[str | None, Meta(description="Set if the bundle's figures were taken at others.")]
    version: str


class Forgotten(Struct):
    id: str
    model: str


class Remembered(Forgotten):
    label: Literal[0, 1]


async def predict(call: Call) -> dict[str, Any]:
    """Score one meme."""
    call.service.model.queue.check_room()  # Before the body is read, a refusal costs next to nothing.
    image, fields = await call.body.form(["text"])
    return (await call.score(image, fields.get("text"))).to_dict()


async def remember(call: Call) -> Remembered:
    """Block or allow a meme and its copies, from the next request on."""
    image, fields = await call.body.form(["text", "label", "id"])
    if fields.get("label") not in ("0", "1"):
        raise HTTPException(422, "send the field `label`: 1 blocks the meme, and 0 allows it")
    label: Literal[0, 1] = 1 if fields["label"] == "1" else 0
    stored, model = await call.service.write(
        lambda classifier: classifier.remember(image, fields.get("text"), label=label, id=fields.get("id"))
    )
    return Remembered(stored, model, label)


async def forget(call: Call) -> Forgotten:
    """Take back the decision about a known meme."""
    if len(ids := call.request.query_params.getlist("id")) != 1:
        raise HTTPException(422, "name one known meme, as in /v1/known?id=ID")
    forgotten, model = await call.service.write(lambda classifier: classifier.forget(*ids))
    if not forgotten:
        raise HTTPException(404, "no known meme has this id")
    return Forgotten(forgotten[0], model)


async def health(call: Call) -> Response:
    """Say which model is serving, and whether it works."""
    classifier = call.service.model.classifier
    ready = await call.service.model.is_ready()
    answer = Health(
        status="ready" if ready else "broken",
        model=classifier.identity,
        backbone=classifier.bundle.model.backbone,
        variant=classifier.variant,
        device=classifier.device,
        precision=classifier.precision,
        thresholds={output.name: output.threshold for output in classifier.outputs},
        threshold_note=classifier.threshold_note,
        version=__version__,
    )
    return JSONResponse(msgspec.to_builtins(answer), 200 if ready else 503)


async def metrics(call: Call) -> Response:
    """Give the metrics in Prometheus's text format."""
    return Response(prometheus_client.generate_latest(call.metrics.registry), media_type="text/plain; version=0.0.4")


_UPLOAD = (400, 413, 415, 422, 503)
_DECISION = form(
    ["image", "label"],
    label={"type": "string", "enum": ["0", "1"], "description": "1 blocks the meme, and 0 allows it."},
    id={"type": "string", "description": "The name that `match` will give. By default, a hash of the meme."},
)
ROUTES = [
    Route("POST", "/v1/predict", predict, {200: Prediction}, _UPLOAD, form(["image"]), counter="scoring"),
    Route("POST", "/v1/known", remember, {200: Remembered}, _UPLOAD, _DECISION, writes=True, counter="known"),
    Route("DELETE", "/v1/known", forget, {200: Forgotten}, (404, 422, 503), query("id"), writes=True, counter="known"),
    Route("GET", "/health", health, {200: Health, 503: Health}, public=True),
    Route("GET", "/metrics", metrics, {200: str}),
]
