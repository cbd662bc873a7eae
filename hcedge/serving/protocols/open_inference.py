"""The Open Inference Protocol of KServe and Triton over HTTP, with Triton's binary tensors and model configuration."""

import io
import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from starlette.responses import Response

from hcedge.inference.memes import Upload
from hcedge.inference.prediction import Prediction
from hcedge.serving.calls import Call, Route, caption_in, respond, to_json
from hcedge.serving.refusals import Refusal, RequestError
from hcedge.version import __version__

_NAME, _VERSION = "hcedge", "1"
_INPUTS = ("image", "text")
_OUTPUTS = {"score": ("FP32", "<f4"), "label": ("INT32", "<i4")}
_JSON_LENGTH = "Inference-Header-Content-Length"
_LENGTH_BYTES = 4  # Each element of a binary BYTES tensor follows its length, which is little-endian.

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class TensorParameters(Struct, frozen=True):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    shared_memory_region: Annotated[None, Meta(description="Shared memory is not offered.")] = None
    classification: Annotated[Literal[0], Meta(description="Classification is not offered.")] = 0


class RequestInput(Struct):
    name: Literal["image", "text"]
    datatype: Literal["BYTES"]
    shape: Annotated[list[_Count], Meta(max_length=2, description="[memes], or [memes, 1].")]
    data: Annotated[list[str | list[str]] | None, Meta(description="Here an image is in base64.")] = None
    parameters: TensorParameters | None = None


class RequestOutput(Struct):
    name: Literal["score", "label"]
    parameters: TensorParameters | None = None


class RequestParameters(Struct):
    binary_data_output: bool = False
    ocr: Annotated[bool, Meta(description="As in /v1/predict.")] = True


class InferenceRequest(Struct):
    inputs: list[RequestInput]
    outputs: Annotated[list[RequestOutput], Meta(max_length=len(_OUTPUTS))] | None = None
    id: Annotated[str, Meta(max_length=4096)] | None = None
    parameters: RequestParameters | None = None


class ResponseOutput(Struct, omit_defaults=True):
    """It has one of `data` and `parameters`, since Triton's C++ client takes any parameters to mean binary data."""

    name: str
    datatype: str
    shape: list[int]
    data: list[float] | None = None
    parameters: dict[str, int] | None = None


class InferenceResponse(Struct):
    model_name: str
    model_version: str
    id: str
    parameters: Annotated[dict[str, str], Meta(description="`model` is the identity of the model that decided.")]
    outputs: list[ResponseOutput]


async def infer(call: Call) -> Response:
    """Score a batch of memes. If one fails, the request does. Each element of `text` is as in /v1/predict."""
    length = call.request.headers.get(_JSON_LENGTH)
    body = await call.body.read(in_base64=length is None)
    if length is not None and not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise RequestError(400, f"{_JSON_LENGTH} must be the length of the JSON at the body's start")
    binary = io.BytesIO(body)
    request = call.body.parse(binary.read(int(length or -1)), InferenceRequest)
    call.id = request.id or None
    predictions = await call.score(_memes(call, request, binary))
    return _answer(request, predictions)


def _memes(call: Call, request: InferenceRequest, binary: io.BytesIO) -> list[Upload]:
    if sorted(tensor.name for tensor in request.inputs) not in (["image"], ["image", "text"]):
        raise RequestError(422, "send one input named `image`, and at most one named `text`")
    counts = {math.prod(tensor.shape) for tensor in request.inputs}
    if len(counts) > 1 or 0 in counts:
        raise RequestError(422, "each input needs one element for each meme, and there must be a meme")
    call.check_room(count := counts.pop())
    elements = {tensor.name: _elements(tensor, count, binary) for tensor in request.inputs}
    if binary.read(1):
        raise RequestError(400, "the body is longer than its JSON and its inputs' binary_data_size together")
    images = [call.body.file_in(image) if isinstance(image, str) else image for image in elements["image"]]
    try:
        texts = [text if isinstance(text, str) else text.decode() for text in elements.get("text", [""] * count)]
    except UnicodeDecodeError:
        raise RequestError(422, "`text` must be in UTF-8") from None
    ocr = request.parameters is None or request.parameters.ocr
    return [Upload(image, caption_in(text, ocr=ocr)) for image, text in zip(images, texts, strict=True)]


def _elements(tensor: RequestInput, count: int, binary: io.BytesIO) -> Sequence[str | bytes]:
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    if size is None:
        texts = [text for row in tensor.data or () for text in ([row] if isinstance(row, str) else row)]
        if len(texts) != count:
            raise RequestError(422, f"the shape of `{tensor.name}` asks for {count} elements, and it has {len(texts)}")
        return texts
    start, lengths, elements = binary.tell(), [], []
    for _ in range(count):
        lengths.append(int.from_bytes(binary.read(_LENGTH_BYTES), "little"))
        elements.append(binary.read(lengths[-1]))
    if not size == binary.tell() - start == count * _LENGTH_BYTES + sum(lengths):
        raise RequestError(400, f"the binary data of `{tensor.name}` does not match its shape and binary_data_size")
    return elements


def _answer(request: InferenceRequest, predictions: list[Prediction]) -> Response:
    shape = next(tensor.shape for tensor in request.inputs if tensor.name == "image")
    all_binary = request.parameters is not None and request.parameters.binary_data_output
    outputs, binary = [], b""
    for asked in request.outputs or [RequestOutput("score"), RequestOutput("label")]:
        datatype, layout = _OUTPUTS[asked.name]
        values = [getattr(prediction, asked.name) for prediction in predictions]
        choice = asked.parameters.binary_data if asked.parameters else None
        if all_binary if choice is None else choice:
            binary += (data := np.array(values, layout).tobytes())
            outputs.append(ResponseOutput(asked.name, datatype, shape, parameters={"binary_data_size": len(data)}))
        else:
            outputs.append(ResponseOutput(asked.name, datatype, shape, values))
    answer = InferenceResponse(_NAME, _VERSION, request.id or "", {"model": predictions[0].model}, outputs)
    if not binary:
        return respond(answer)
    text = to_json(answer)
    return Response(text + binary, headers={_JSON_LENGTH: str(len(text))}, media_type="application/octet-stream")


async def live(_: Call) -> dict[str, Any]:
    """Say that the process answers."""
    return {"live": True}


async def ready(call: Call) -> Response:
    """Say whether the model works, as /health does."""
    works = await call.service.model.fault() is None
    return respond({"name": _NAME, "live": True, "ready": works}, 200 if works else 503)


async def server_metadata(_: Call) -> dict[str, Any]:
    """Name the server and its extensions of the protocol."""
    return {"name": _NAME, "version": __version__, "extensions": ["binary_tensor_data", "model_configuration"]}


async def model_metadata(_: Call) -> dict[str, Any]:
    """Describe the model's inputs and outputs."""
    return {
        "name": _NAME,
        "versions": [_VERSION],
        "platform": _NAME,
        "inputs": [{"name": name, "datatype": "BYTES", "shape": [-1]} for name in _INPUTS],
        "outputs": [{"name": name, "datatype": kind, "shape": [-1]} for name, (kind, _) in _OUTPUTS.items()],
    }


async def model_configuration(_: Call) -> dict[str, Any]:
    """Describe them in Triton's own terms, which can say that `text` is optional."""
    inputs = [{"name": name, "data_type": "TYPE_STRING", "dims": [-1], "optional": name == "text"} for name in _INPUTS]
    outputs = [{"name": name, "data_type": f"TYPE_{kind}", "dims": [-1]} for name, (kind, _) in _OUTPUTS.items()]
    return {"name": _NAME, "platform": _NAME, "backend": _NAME, "max_batch_size": 0, "input": inputs, "output": outputs}


def _reword(_: int, refusal: Refusal) -> Refusal:
    """Triton's clients show nothing but the message, so it starts with the code."""
    return msgspec.structs.replace(refusal, error=f"{refusal.code}: {refusal.error}")


_route = partial(Route, reword=_reword)
ROUTES = [
    _route("GET", "/v2", server_metadata, {200: dict}),
    _route("GET", "/v2/health/live", live, {200: dict}, "anyone"),
    _route("GET", "/v2/health/ready", ready, {200: dict, 503: dict}, "anyone"),
]
for _model in (f"/v2/models/{_NAME}", f"/v2/models/{_NAME}/versions/{_VERSION}"):
    ROUTES += [
        _route("GET", _model, model_metadata, {200: dict}),
        _route("GET", f"{_model}/config", model_configuration, {200: dict}),
        _route("GET", f"{_model}/ready", ready, {200: dict, 503: dict}, "anyone"),
        _route("POST", f"{_model}/infer", infer, {200: InferenceResponse}, body=InferenceRequest, binary=True),
    ]
