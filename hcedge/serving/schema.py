"""What the OpenAPI description says of requests and answers."""

from typing import Any

from pydantic import BaseModel, Field


class Scored(BaseModel):
    score: float = Field(ge=0, le=1, description="1 is hateful.")
    label: int = Field(ge=0, le=1, description="1 if the meme is flagged.")
    scores: dict[str, float] | None = Field(None, description="By output, if the model has several.")
    labels: dict[str, int] | None = Field(None, description="By output, if the model has several.")
    views: int = Field(description="How many pairs of a frame and a caption window were scored.")
    frame: int = Field(description="The frame that gave the score.")
    window: int = Field(description="The caption window that gave the score.")
    text: str | None = Field(None, description="The caption that OCR read, if none was given.")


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
