"""The forms that a request may take, and those that it may not."""

import base64
import gzip
import io
import json
import random

import requests
from PIL import Image

from tests.lettering import lettered
from tests.services.serving.servers import AUTHORISED, TOKEN, encoded, get, outcome, post, send, tensor

INFER = "/v2/models/hcedge/infer"


def predict(server, data, kind="application/json", headers=None, **query):
    headers = AUTHORISED | {"Content-Type": kind} | (headers or {})
    return send(server, "POST", "/v1/predict", data=data, headers=headers, params=query)


def infer(server, inputs, binary=None, **request):
    text = json.dumps({"inputs": inputs, **request}).encode()
    length = {} if binary is None else {"Inference-Header-Content-Length": str(len(text))}
    return send(server, "POST", INFER, data=text + (binary or b""), headers=AUTHORISED | length)


def test_every_form_of_an_upload_gets_the_same_answer_with_its_id(server, pair):
    image, text = pair[0], f"{pair[1]} thé"
    expected, plain = {"id": "007"} | post(server, image, text).json(), encoded(image)
    spellings = (plain, plain.rstrip("="), base64.encodebytes(image).decode(), f"data:image/png;base64,{plain}")
    bodies = [json.dumps({"image": spelling, "text": text, "id": "007"}) for spelling in spellings]
    responses = [
        post(server, image, data={"text": text, "id": "007"}),
        *(predict(server, body) for body in bodies),
        predict(server, bodies[0].replace("/", "\\/").encode("utf-8-sig"), "Application/JSON; charset=utf-8"),
        predict(server, gzip.compress(bodies[0].encode()), headers={"Content-Encoding": "gzip"}),
        *(
            predict(server, image, kind, text=text, id="007")
            for kind in ("image/png", "application/octet-stream", None)
        ),
    ]
    assert [response.json() for response in responses] == [expected] * len(responses)
    assert predict(server, json.dumps({"image": plain, "text": text, "id": 7})).json()["id"] == 7
    assert predict(server, json.dumps({"image": "a.png", "id": 7})).json()["id"] == 7


def test_the_file_limit_is_the_same_in_base64(server):
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "PNG")
    for size, status in ((1_000_000, 200), (1_000_001, 413)):
        spelling = base64.encodebytes(file.getvalue().ljust(size, b"\0")).decode()
        assert predict(server, json.dumps({"image": spelling, "text": "tea"})).status_code == status


def test_an_empty_text_is_no_caption_and_only_ocr_false_says_that_there_is_no_lettering(server, fp32):
    lettered(((40, 40), "tea and cake"), size=(320, 120)).save(file := io.BytesIO(), "PNG")
    image = file.getvalue()
    read, wordless = post(server, image, None).json(), fp32.predict(image, "").score
    assert (read["text"], read["score"] != wordless) == ("tea and cake", True)
    assert post(server, image, "").json() == read
    assert predict(server, json.dumps({"image": encoded(image), "text": " \r\n"})).json() == read
    assert abs(post(server, image, data={"text": "", "ocr": "false"}).json()["score"] - wordless) < 1e-6
    assert post(server, image, params={"ocr": "false"}).json() == post(server, image).json()
    inputs = [tensor("image", image), tensor("text", "")]
    assert infer(server, inputs).json()["outputs"][0]["data"] == [read["score"]]
    assert abs(infer(server, inputs, parameters={"ocr": False}).json()["outputs"][0]["data"][0] - wordless) < 1e-6


def test_an_upload_hook_gets_its_chosen_status_for_a_flag(server, fp32, memes):
    """pict-rs streams the file with its type, takes any 2xx as a pass, and can hold a token only in its URL."""
    by_label = {fp32.predict(meme.image, meme.caption).label: meme for meme in memes[:12]}
    for label, status in ((0, 200), (1, 403)):
        meme, url = by_label[label], server.url.replace("//", f"//hook:{TOKEN}@") + "/v1/predict?flagged_status=403"
        chunks, headers = iter([meme.image.read_bytes()]), {"Content-Type": "image/png"}
        response = requests.post(url, chunks, headers=headers, params={"text": meme.caption}, timeout=30)
        assert (response.status_code, response.json()["label"]) == (status, label)
    image, text = meme.image.read_bytes(), meme.caption
    assert [post(server, image, text, params={"flagged_status": s}).status_code for s in (422, 451)] == [422, 451]
    for query in ({"flaged_status": 403}, {"flagged_status": 204}, {"flagged_status": "yes"}, {"text": "twice"}):
        assert outcome(post(server, image, text, params=query)) == (422, "wrong_call")
    assert post(server, image, headers={}, auth=(TOKEN, "wrong")).status_code == 401


def test_every_refusal_has_a_code(server, pair):
    whole, packed = json.dumps({"image": encoded(pair[0]), "text": "tea"}), {"Content-Encoding": "gzip"}
    for response, expected in [
        (predict(server, whole[:-1]), (400, "wrong_call")),
        (predict(server, whole.encode("utf-16")), (400, "wrong_call")),
        (predict(server, whole, headers=packed), (400, "wrong_call")),
        (predict(server, gzip.compress(whole.encode())[:-4], headers=packed), (400, "wrong_call")),
        (predict(server, gzip.compress(pair[0]) * 2, "image/png", packed), (400, "wrong_call")),
        (send(server, "POST", "/v1/moderations", data='{"a":' + "[" * 100_000), (400, "wrong_call")),
        (send(server, "POST", "/v1/moderations", json={"input": [""] * 100_000}), (413, "past_limit")),
        (predict(server, whole, headers={"Content-Encoding": "br"}), (415, "wrong_call")),
        (predict(server, whole.replace("text", "caption")), (422, "wrong_call")),
        (predict(server, '{"text": "tea"}'), (422, "wrong_call")),
        (predict(server, b"", "image/png"), (422, "bad_image")),
        (get(server, "/v1/predict"), (405, "wrong_call")),
        (get(server, "/v3"), (404, "not_found")),
    ]:
        assert outcome(response) == expected, response.text


def test_tensors_that_disagree_with_their_description_are_refused(server, pair):
    image, text = tensor("image", pair[0]), tensor("text", "tea")
    for response, status in [
        (infer(server, [text]), 422),
        (infer(server, [image, image]), 422),
        (infer(server, [tensor("image")]), 422),
        (infer(server, [image, tensor("text", "tea", "cake")]), 422),
        (infer(server, [image | {"shape": [2]}]), 422),
        (infer(server, [image | {"datatype": "FP32"}]), 422),
        (infer(server, [image | {"parameters": {"shared_memory_region": "a"}}]), 422),
        (infer(server, [image, text], outputs=[{"name": "logits"}]), 422),
        (infer(server, [image, text], outputs=[{"name": "score", "parameters": {"classification": 2}}]), 422),
        (infer(server, [image, text | {"parameters": {"binary_data_size": 5}}], b"\1\0\0\0\xff"), 422),
        (infer(server, [image | {"shape": [2**30, 2**30]}]), 413),
        (infer(server, [tensor("image", *[pair[0]] * 9)]), 413),
        (infer(server, [image | {"data": [image["data"]], "shape": [1, 1]}, text]), 200),
    ]:
        assert response.status_code == status, response.text


def test_binary_data_of_any_other_length_is_a_400(server, pair):
    binary, generator = len(pair[0]).to_bytes(4, "little") + pair[0], random.Random(0)

    def status(data, size):
        image = {"name": "image", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": size}}
        return infer(server, [image, tensor("text", "tea")], data).status_code

    whole = len(binary)
    assert status(binary, whole) == 200
    for size in (0, 3, 4, whole - 1, whole + 1, *generator.sample(range(whole), 5)):
        changed = (binary + b"\0")[:size]
        assert {status(changed, size), status(changed, whole), status(binary, size)} == {400}, size
    for length in ("-1", "x", "9" * 5000, "999"):
        headers = AUTHORISED | {"Inference-Header-Content-Length": length}
        assert send(server, "POST", INFER, data="{}", headers=headers).status_code == 400
