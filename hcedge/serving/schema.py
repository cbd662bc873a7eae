"""What the OpenAPI description says of requests and answers."""

from typing import Any

import msgspec
from pydantic import BaseModel, Field

from hcedge.inference.prediction import Prediction, field_names


def prediction_response() -> dict[str, Any]:
    """Describe a 200 answer. Fields that can be absent, such as `scores` for a model with one output, are optional."""
    schema: dict[str, Any] = msgspec.json.schema(Prediction)["$defs"]["Prediction"]
    schema["required"] = [name for name in field_names(1) if "anyOf" not in schema["properties"][name]]
    return {"content": {"application/json": {"schema": schema}}}


class Health(BaseModel):
    status: str
    bundle: str = Field(description="Equal on servers that run the same weights, variant, thresholds and settings.")
    backbone: str
    variant: str
    device: str
    precision: str
    version: str


class Refusal(BaseModel):
    error: str


MEME = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["image"],
                "additionalProperties": False,
                "properties": {
                    "image": {"type": "string", "format": "binary", "description": "The image file's bytes."},
                    "text": {
                        "type": "string",
                        "description": "The caption, which may be empty. If absent, OCR reads it.",
                    },
                },
            }
        }
    },
}

_CAUSES = {
    400: "The body is not valid multipart.",
    401: "The bearer token is missing or wrong.",
    413: "The upload is too large.",
    415: "The body is not multipart/form-data.",
    422: "This meme cannot be scored.",
    503: "The server is overloaded. Send it again after Retry-After seconds.",
}
REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": cause} for status, cause in _CAUSES.items()
}
METRICS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}, 401: REFUSALS[401]}
