"""What the OpenAPI description says of requests and answers."""

from typing import Any, Literal

import msgspec
from pydantic import BaseModel, Field

from hcedge.inference.classifier import Classifier
from hcedge.inference.prediction import Prediction, field_names
from hcedge.version import __version__

_Responses = dict[int | str, dict[str, Any]]


class _Answer(BaseModel):
    model: str = Field(description="Equal on servers that run the same weights, graphs, thresholds and settings.")


class Health(_Answer):
    status: Literal["ready", "broken"]
    bundle: str = Field(description="The same as `model`.")
    backbone: str
    variant: str
    device: str
    precision: str
    thresholds: dict[str, float] = Field(description="For each output, the score from which a meme is flagged.")
    threshold_note: str | None = Field(description="Set when the bundle's figures were taken at other thresholds.")
    version: str

    @classmethod
    def describe(cls, classifier: Classifier, *, ready: bool) -> "Health":
        return cls(
            status="ready" if ready else "broken",
            model=classifier.identity,
            bundle=classifier.identity,
            backbone=classifier.bundle.model.backbone,
            variant=classifier.variant,
            device=classifier.device,
            precision=classifier.precision,
            thresholds={output.name: output.threshold for output in classifier.outputs},
            threshold_note=classifier.threshold_note,
            version=__version__,
        )


class Refusal(_Answer):
    error: str


class Forgotten(_Answer):
    id: str


class Remembered(Forgotten):
    label: Literal[0, 1]


_CAUSES = {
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


def _refusals(*statuses: int) -> _Responses:
    return {status: {"model": Refusal, "description": _CAUSES[status]} for status in statuses}


def _form(required: list[str], **parts: dict[str, Any]) -> dict[str, Any]:
    image = {"type": "string", "format": "binary", "description": "The image file's bytes."}
    text = {"type": "string", "description": "The caption, which may be empty. If it is absent, OCR reads it."}
    properties = {"image": image, "text": text, **parts}
    form = {"type": "object", "required": required, "additionalProperties": False, "properties": properties}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


MEME = _form(["image"])
DECISION = _form(
    ["image", "label"],
    label={"type": "string", "enum": ["0", "1"], "description": "1 blocks the meme, and 0 allows it."},
    id={"type": "string", "description": "The name that `match` will give. By default, a hash of the meme."},
)
KNOWN_ID = {"parameters": [{"name": "id", "in": "query", "required": True, "schema": {"type": "string"}}]}

(_PREDICTION,), _PREDICTION_TYPES = msgspec.json.schema_components(
    [Prediction], ref_template="#/components/schemas/{name}"
)

PREDICTED: _Responses = {
    200: {"content": {"application/json": {"schema": _PREDICTION}}},
    **_refusals(400, 401, 413, 415, 422, 500, 503),
}
REMEMBERED: _Responses = {200: {"model": Remembered}, **_refusals(400, 401, 403, 413, 415, 422, 500, 503)}
FORGOTTEN: _Responses = {200: {"model": Forgotten}, **_refusals(401, 403, 404, 422, 500, 503)}
HEALTH: _Responses = {200: {"model": Health}, 503: {"model": Health, "description": "The model does not work."}}
METRICS: _Responses = {200: {"content": {"text/plain": {}}}, **_refusals(401)}


def completed(document: dict[str, Any]) -> dict[str, Any]:
    """Add the token and the prediction's types to FastAPI's description."""
    prediction = _PREDICTION_TYPES["Prediction"]
    # An answer leaves out a field that is None, and the fields for each output when the model has only one.
    always = [name for name in field_names(1) if "anyOf" not in prediction["properties"][name]]
    document["components"]["schemas"] |= _PREDICTION_TYPES | {"Prediction": prediction | {"required": always}}
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document
