"""The OpenAPI description, which is derived from the routes and from the types of their answers."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from hcedge.inference.prediction import field_names
from hcedge.serving.calls import Route
from hcedge.serving.refusals import CAUSES, Refusal
from hcedge.version import __version__


def form(required: list[str], **parts: dict[str, Any]) -> dict[str, Any]:
    """Describe a multipart body with a meme and these further parts."""
    image = {"type": "string", "format": "binary", "description": "The image file's bytes."}
    text = {"type": "string", "description": "The caption, which may be empty. If it is absent, OCR reads it."}
    properties = {"image": image, "text": text, **parts}
    schema = {"type": "object", "required": required, "additionalProperties": False, "properties": properties}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


def query(name: str) -> dict[str, Any]:
    return {"parameters": [{"name": name, "in": "query", "required": True, "schema": {"type": "string"}}]}


def describe(routes: Sequence[Route], *, secured: bool) -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def answer(status: int, kind: Any) -> dict[str, Any]:
        (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        schemas.update(components)
        content = {"text/plain" if kind is str else "application/json": {"schema": schema}}
        return {"description": CAUSES[status] if kind is Refusal else HTTPStatus(status).phrase, "content": content}

    paths: dict[str, Any] = {}
    for route in routes:
        refusals = [*route.refusals, 500, *([] if route.public else [401]), *([403] if route.writes else [])]
        answers = dict.fromkeys(refusals, Refusal) | dict(route.answers)
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "description": route.handle.__doc__,
            "responses": {str(status): answer(status, answers[status]) for status in sorted(answers)},
            "security": [{"token": []}] if secured and not route.public else [],
            **route.request,
        }
    # An answer leaves out a field that is None, and the fields for each output when the model has only one.
    prediction = schemas["Prediction"]
    prediction["required"] = [name for name in field_names(1) if "anyOf" not in prediction["properties"][name]]
    return {
        "openapi": "3.1.0",
        "info": {"title": "hcedge", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
