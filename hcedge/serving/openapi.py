"""The OpenAPI description, which is derived from the routes and from the types that they read and write."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, get_type_hints

import msgspec

from hcedge.inference.prediction import field_names
from hcedge.serving.calls import Route
from hcedge.serving.refusals import CAUSES
from hcedge.serving.tokens import Tokens
from hcedge.version import __version__

_Json = dict[str, Any]
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_TOKENS = {"bearer": "The token.", "basic": "The token as the password, with any user's name."}


def describe(routes: Sequence[Route], tokens: Tokens) -> _Json:
    schemas: _Json = {}
    paths: _Json = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "description": route.handle.__doc__,
            "security": [{scheme: []} for scheme in _TOKENS if tokens.needed_for(route.access)],
            **_request(route, schemas),
            "responses": _responses(route, schemas),
        }
    # An answer leaves out a field that is None, and the fields for each output when the model has only one.
    prediction = schemas["Prediction"]
    prediction["required"] = [name for name in field_names(1) if "anyOf" not in prediction["properties"][name]]
    prediction["properties"]["id"] = schemas["Refusal"]["properties"]["id"] | {"description": "The request's own."}
    schemes = {scheme: {"type": "http", "scheme": scheme, "description": text} for scheme, text in _TOKENS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "hcedge", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": schemes},
    }


def _request(route: Route, schemas: _Json) -> _Json:
    fields = msgspec.json.schema_components([route.query])[1][route.query.__name__] if route.query else {}
    required = [] if route.body else fields.get("required", [])  # An upload's fields may be in its body.
    parameters = [
        {"name": name, "in": "query", "required": name in required, "schema": schema}
        for name, schema in fields.get("properties", {}).items()
    ]

    def with_image(**image: str) -> _Json:
        properties = {"image": {"type": "string", **image}} | fields["properties"]
        return {"schema": fields | {"properties": properties, "required": ["image", *fields["required"]]}}

    if route.body is None:
        return {"parameters": parameters}
    if route.body == "upload":
        content = {
            "multipart/form-data": with_image(format="binary"),
            "application/json": with_image(description="The file in base64, bare or in a data: URL."),
            **dict.fromkeys(("image/*", "video/*", "application/octet-stream"), _BINARY),
        }
    else:
        content = _content([route.body], schemas, binary=route.binary)
    return {"parameters": parameters, "requestBody": {"required": True, "content": content}}


def _responses(route: Route, schemas: _Json) -> _Json:
    refused = [500]
    refused += {"anyone": [], "client": [401], "moderator": [401, 403, 404, 422, 503]}[route.access]
    refused += [400, 413, 415, 422, 501, 503] if route.body else []
    responses = {}
    for status, kind in route.answers.items():
        meaning = HTTPStatus(status).phrase if isinstance(status, int) else "The status that the request chose."
        responses[str(status)] = {"description": meaning, "content": _content([kind], schemas, binary=route.binary)}
    for status in refused:
        kinds = [get_type_hints(route.reword)["return"], route.answers.get(f"{status // 100}XX")]
        responses[str(status)] = {
            "description": CAUSES[status],
            "content": _content(list(filter(None, kinds)), schemas),
        }
    return dict(sorted(responses.items()))


def _content(kinds: list[Any], schemas: _Json, *, binary: bool = False) -> _Json:
    """Describe a body that has one of these types, and add the types that it refers to to `schemas`."""
    choices, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas.update(components)
    schema = {"anyOf": list(choices)} if len(choices) > 1 else choices[0]
    content = {"text/plain" if kinds == [str] else "application/json": {"schema": schema}}
    return content | ({"application/octet-stream": _BINARY} if binary else {})
