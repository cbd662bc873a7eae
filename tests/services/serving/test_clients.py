"""Other people's clients, unchanged, against a real server."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from hcedge.inference import towers
from hcedge.serving import create_app
from tests.services.serving.servers import AUTHORISED, TOKEN, encoded, eventually, hosting, image_part, metric, post


class RefusedError(Exception):
    """Its arguments are the status, the code and the message, as the client shows them."""


def moderate(server, parts, token=TOKEN):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=token or "none", max_retries=0) as client:
        return client.moderations.create(model="omni-moderation-latest", input=parts)


def triton_client(server):
    return closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}"))


def triton_input(name, elements, *, binary=True):
    array = np.array(elements, object)
    return triton.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array, binary)


def by_openai(server, image, token=TOKEN):
    try:
        return moderate(server, [image_part(image)], token).results[0].category_scores.hate
    except openai.APIStatusError as error:
        raise RefusedError(error.status_code, error.code, error.body["message"]) from None


def by_triton(server, image, token=TOKEN):
    with triton_client(server) as client:
        try:
            headers = {"Authorization": f"Bearer {token}"} if token else None
            return client.infer("hcedge", [triton_input("image", [image])], headers=headers).as_numpy("score").item()
        except InferenceServerException as error:
            raise RefusedError(int(error.status()), *error.message().split(": ", 1)) from None


def by_curl(server, image, token=TOKEN, options=("-H", "Content-Type: image/png", "--data-binary", "@-")):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    command = ["curl", "-qsS", "--noproxy", "*", "-w", "\n%{http_code}", *options, f"{server.url}/v1/predict"]
    output = subprocess.check_output([*command, *(["--oauth2-bearer", token] if token else [])], input=image)
    answer, status = map(json.loads, output.splitlines())
    if status != 200:
        raise RefusedError(status, answer["code"], answer["error"])
    return answer["score"]


CLIENTS = (by_openai, by_triton, by_curl)


def refusal(client, *arguments):
    with pytest.raises(RefusedError) as raised:
        client(*arguments)
    return raised.value.args


def test_each_client_gets_the_multipart_routes_score(server, pair):
    expected = post(server, pair[0], None).json()["score"]
    assert [client(server, pair[0]) for client in CLIENTS] == [expected] * len(CLIENTS)


def test_curl_gets_it_in_every_form_and_through_the_unix_socket(server, pair):
    expected, body = post(server, *pair).json()["score"], json.dumps({"image": encoded(pair[0]), "text": pair[1]})
    form = ["-F", "image=@-", "--form-string", f"text={pair[1]}"]
    assert by_curl(server, pair[0], options=form) == expected
    assert by_curl(server, pair[0], options=[*form, "--unix-socket", server.socket]) == expected
    assert by_curl(server, b"", options=["-H", "Content-Type: application/json", "-d", body]) == expected


@pytest.mark.parametrize("client", CLIENTS)
def test_each_client_gets_a_clear_error_for_a_bad_image_a_large_one_and_a_missing_token(server, client):
    for image, token, expected, words in [
        (b"junk", TOKEN, (422, "bad_image"), "not a readable image"),
        (bytes(3_000_000), TOKEN, (413, "past_limit"), "1 file megabytes"),
        (bytes(900_000), None, (401, "unauthorised"), "Authorization: Bearer"),
    ]:
        status, code, message = refusal(client, server, image, token)
        assert ((status, code), words in message) == (expected, True)


def test_each_client_gets_a_clear_error_for_a_full_queue(fp32, pair, monkeypatch):
    go, score = threading.Event(), towers.score_views
    with hosting(create_app(fp32, token=TOKEN, max_pending=1)) as app, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(towers, "score_views", lambda *arguments: go.wait(30) and score(*arguments))
        first = pool.submit(post, app, *pair)
        eventually(lambda: metric(app, "hcedge_pending") == 1)
        refusals = {refusal(client, app, bytes(900_000)) for client in CLIENTS}
        go.set()
        assert first.result().ok
        assert metric(app, 'hcedge_requests_total{status="503"}') == len(CLIENTS)
    assert refusals == {(503, "overloaded", "the queue is full: 1 memes are waiting already")}


def test_openais_client_has_text_scored_beside_the_lettering_and_sees_no_other_category(server, fp32, memes):
    images, title = [meme.image.read_bytes() for meme in memes[:2]], memes[2].caption
    expected = [fp32.predict(image, None, [title]) for image in images]
    answer = moderate(server, [{"type": "text", "text": title}, *map(image_part, images)])
    (result,) = answer.results
    assert result.predictions == [pytest.approx(prediction.to_dict(), abs=1e-5) for prediction in expected]
    assert all(prediction["views"] > 1 and "text" in prediction for prediction in result.predictions)
    assert result.category_scores.hate == max(prediction["score"] for prediction in result.predictions)
    assert result.flagged is result.categories.hate is any(prediction.label for prediction in expected)
    assert (result.category_applied_input_types.hate, answer.model) == (["image", "text"], fp32.identity)
    for group in (result.categories, result.category_scores, result.category_applied_input_types):
        assert [name for name, value in group if value is not None] == ["hate"]


def test_what_cannot_be_judged_is_an_error_to_openais_client(server, pair):
    url = {"type": "image_url", "image_url": {"url": f"{server.url}/v1/known"}}
    before = metric(server, 'hcedge_known_requests_total{status="401"}')
    for parts, words in [
        ("tea", "text alone"),
        (["tea", "cake"], "text alone"),
        ([{"type": "text", "text": "tea"}], "text alone"),
        ([], "text alone"),
        ([url], "no path or URL"),
        ([image_part(pair[0]), {"type": "input_audio"}], "input_audio"),
        ([image_part(pair[0]), "a" * 3000, "b" * 3000], "caption characters"),
        ([image_part(pair[0]), image_part(b"junk")], "image 1 "),
    ]:
        with pytest.raises(openai.UnprocessableEntityError, match=words):
            moderate(server, parts)
    assert metric(server, 'hcedge_known_requests_total{status="401"}') == before


def test_tritons_client_reads_health_and_metadata(server):
    with triton_client(server) as client:
        assert client.is_server_live() and client.is_server_ready()
        ready = [client.is_model_ready(*name) for name in (["hcedge"], ["hcedge", "1"], ["hcedge", "2"], ["other"])]
        assert ready == [True, True, False, False]
        assert "binary_tensor_data" in client.get_server_metadata(AUTHORISED)["extensions"]
        metadata = client.get_model_metadata("hcedge", headers=AUTHORISED)
        tensors = {tensor["name"]: tensor["datatype"] for tensor in metadata["inputs"] + metadata["outputs"]}
        assert tensors == {"image": "BYTES", "text": "BYTES", "score": "FP32", "label": "INT32"}
        inputs = client.get_model_config("hcedge", headers=AUTHORISED)["input"]
        assert [tensor["name"] for tensor in inputs if tensor["optional"]] == ["text"]
        with pytest.raises(InferenceServerException, match="no such route, method or model"):
            client.get_model_metadata("other", headers=AUTHORISED)


@pytest.mark.parametrize(
    ("binary", "compression", "shape"),
    [
        ({"image", "text", "score", "label"}, None, (4,)),
        (set(), None, (4, 1)),
        ({"image", "label"}, "gzip", (4,)),
        ({"text", "score"}, "deflate", (4, 1)),
    ],
)
def test_tritons_client_scores_a_batch_in_any_mix_of_json_and_binary(server, memes, binary, compression, shape):
    pairs = [(meme.image.read_bytes(), f"{meme.caption} thé") for meme in memes[:4]]
    expected = [post(server, *pair).json() for pair in pairs]
    images = [image if "image" in binary else encoded(image) for image, _ in pairs]
    inputs = [
        triton_input(name, np.array(elements, object).reshape(shape), binary=name in binary)
        for name, elements in (("text", [text for _, text in pairs]), ("image", images))
    ]
    outputs = [triton.InferRequestedOutput(name, name in binary) for name in ("label", "score")]
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    with triton_client(server) as client:
        headers = dict(AUTHORISED)  # The client adds its own to these.
        result = client.infer("hcedge", inputs, "1", outputs, request_id="a", headers=headers, **options)
    for name in ("score", "label"):
        np.testing.assert_allclose(result.as_numpy(name), np.reshape([row[name] for row in expected], shape), atol=1e-5)
        assert ("data" in result.get_output(name)) != (name in binary)
    assert (result.get_response()["id"], result.get_response()["parameters"]) == ("a", {"model": expected[0]["model"]})
