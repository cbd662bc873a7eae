"""The ASGI app around a classifier that the tests can break."""

import errno
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

from hcedge import Classifier
from hcedge.errors import DeviceError, InferenceError, InputError, MissingExtraError, OutOfMemoryError, UnreadTextError
from hcedge.inference import towers
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.serving import create_app, model, serve
from tests.services.serving.servers import (
    TOKEN,
    eventually,
    get,
    hosting,
    image_part,
    metric,
    outcome,
    post,
    send,
    tensor,
)


@pytest.fixture(scope="module", autouse=True)
def _without_ocr():
    """Each warm-up and each health check would otherwise run OCR, which these tests do not look at."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Preprocessor, "_read", lambda *_, **__: "tea")
        yield


@pytest.fixture(scope="module")
def app(fp32):
    with hosting(create_app(fp32)) as started:
        yield started


def break_backend(patch, fault):
    score = towers.score_views

    def broken(*arguments):
        if fault is not None:
            raise fault
        return [np.full_like(scores, np.nan) for scores in score(*arguments)]

    patch.setattr(towers, "score_views", broken)


def fail_on(patch, odd, fault):
    prepare = Preprocessor.prepare

    def failing(self, image, *arguments, **options):
        if image == odd:
            raise fault
        return prepare(self, image, *arguments, **options)

    patch.setattr(Preprocessor, "prepare", failing)


@pytest.mark.parametrize("token", ["", " ", "two words", "thé"])
def test_a_token_that_no_client_could_send_is_refused(fp32, token):
    with pytest.raises(ValueError, match="token"):
        create_app(fp32, token=token)
    with pytest.raises(ValueError, match="token"):
        serve(lambda: fp32, port=0, token=token)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, (500, "server_fault")),  # The scores are NaN.
        (DeviceError("the GPU fell off the bus", remedy="Reseat it"), (500, "device_fault")),
        (OutOfMemoryError("the GPU is full"), (503, "out_of_memory")),
        (MemoryError(), (503, "out_of_memory")),
        (RuntimeError("private"), (500, "server_fault")),
    ],
)
def test_our_own_fault_is_a_5xx_and_health_says_so_until_it_is_over(app, pair, caplog, fault, expected):
    with pytest.MonkeyPatch.context() as patch:
        break_backend(patch, fault)
        response = post(app, *pair)
        assert (outcome(response), set(response.json())) == (expected, {"error", "code", "model"})
        assert "Reseat" not in response.text
        assert outcome(post(app, b"junk")) == (422, "bad_image")
        eventually(lambda: get(app, "/health").status_code == 503)
        assert get(app, "/health").json()["status"] == "broken"
        assert [get(app, f"/v2/health/{check}").status_code for check in ("live", "ready")] == [200, 503]
    eventually(lambda: get(app, "/health").ok)  # No meme is sent, as behind a load balancer.
    assert "The model failed" in caplog.text
    assert "private" not in caplog.text + response.text


def test_a_machine_that_cannot_decode_is_not_blamed_on_the_upload_and_is_not_ready(app, pair):
    def no_more_files(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image, "open", no_more_files)
        assert outcome(post(app, *pair)) == (500, "server_fault")
        eventually(lambda: outcome(get(app, "/health")) == (503, "server_fault"))
    eventually(lambda: get(app, "/health").ok)


def test_one_odd_upload_leaves_the_server_ready_even_while_the_sample_waits(app, monkeypatch):
    go, score = threading.Event(), towers.score_views
    fail_on(monkeypatch, b"odd", InferenceError("a decoder crashed"))
    assert outcome(post(app, b"odd")) == (500, "server_fault")
    monkeypatch.setattr(towers, "score_views", lambda *arguments: go.wait(30) and score(*arguments))
    status = get(app, "/health").status_code
    go.set()
    assert status == get(app, "/health").status_code == 200


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (InputError("this is HEIC", code="missing_extra", remedy="Run pip for heic"), (501, "missing_extra")),
        (MissingExtraError("video needs av: Run pip for video"), (501, "missing_extra")),
        (InputError("the meme has no caption", code="no_caption", remedy="Run pip for ocr"), (501, "no_caption")),
        (InputError("it is too large", code="past_limit", remedy="Run with a larger limit"), (422, "past_limit")),
    ],
)
def test_a_remedy_is_logged_once_and_never_sent(app, monkeypatch, caplog, fault, expected):
    fail_on(monkeypatch, b"odd", fault)
    responses = [post(app, b"odd") for _ in range(3)]
    assert {outcome(response) for response in responses} == {expected}
    assert ("Run" in responses[0].text, caplog.text.count("Run")) == (False, 1)
    assert get(app, "/health").ok


def test_unread_text_is_an_error_with_the_pictures_score_in_every_protocol(bundle, pair, monkeypatch):
    def unread(*_, **__):
        raise UnreadTextError("OCR cannot read the lettering", remedy="Run hcedge export")

    with Classifier(bundle, "cpu", "fp32", threshold=1) as classifier:
        monkeypatch.setattr(Preprocessor, "_read", unread)
        alone = pytest.approx(classifier.predict(pair[0], "").score)
        with hosting(create_app(classifier)) as app:
            own = post(app, pair[0], None, params={"id": "a"}).json()
            openai = send(app, "POST", "/v1/moderations", json={"input": [image_part(pair[0])]}).json()["error"]
            triton = send(app, "POST", "/v2/models/hcedge/infer", json={"inputs": [tensor("image", pair[0])]}).json()
    for refusal in (own, openai, triton):
        assert (refusal["code"], refusal["picture_score"], "export" in str(refusal)) == ("unread_text", alone, False)
    assert own["id"] == "a"


def test_a_pipeline_of_decoder_processes_serves_the_same_answers(bundle, fp32, memes):
    """A backend that has a largest batch is fed as a GPU is."""
    pairs = [(meme.image.read_bytes(), meme.caption) for meme in memes[:12]]
    expected = [pytest.approx(result.to_dict(), abs=1e-4) for result in fp32.predict_many(pairs)]
    with Classifier(bundle, "cpu", "fp32", threads=1) as classifier:
        classifier.backend.max_batch = 4
        with hosting(create_app(classifier)) as app, ThreadPoolExecutor(6) as pool:
            assert psutil.Process().children()
            assert list(pool.map(lambda pair: post(app, *pair).json(), pairs)) == expected
            assert post(app, b"junk").status_code == 422


def test_health_tests_an_idle_model(app, monkeypatch):
    monkeypatch.setattr(model, "FRESH_SECONDS", 0)
    with pytest.MonkeyPatch.context() as patch:
        break_backend(patch, DeviceError("the GPU fell off the bus"))
        eventually(lambda: get(app, "/health").status_code == 503)
    eventually(lambda: get(app, "/health").ok)


def test_a_model_that_hangs_is_not_ready(app, monkeypatch):
    go, score = threading.Event(), towers.score_views
    monkeypatch.setattr(model, "FRESH_SECONDS", 0)
    monkeypatch.setattr(model, "STALL_SECONDS", 0.4)
    monkeypatch.setattr(towers, "score_views", lambda *arguments: go.wait(30) and score(*arguments))
    assert get(app, "/health").status_code == 503
    go.set()
    eventually(lambda: get(app, "/health").ok)


def test_known_memes_cannot_be_changed_without_a_token(bundle, pair, tmp_path):
    with Classifier(bundle, "cpu", "fp32", known=tmp_path / "known") as classifier:
        classifier.remember(*pair, label=1, id="a")
        with hosting(create_app(classifier)) as app:
            assert post(app, pair[0], route="/v1/known", data={"label": "0", "text": pair[1]}).status_code == 403
            assert requests.delete(f"{app.url}/v1/known?id=a", timeout=30).status_code == 403
            assert post(app, *pair).json()["match"]["label"] == 1


def test_a_server_without_a_file_of_known_memes_says_so(fp32, pair, caplog):
    with hosting(create_app(fp32, token=TOKEN)) as app:
        response = post(app, pair[0], route="/v1/known", data={"label": "1", "text": ""})
    assert (outcome(response), "--known" in response.text, "--known" in caplog.text) == (
        (403, "forbidden"),
        False,
        True,
    )


def test_metrics_show_drift_and_the_flag_rate(fp32, memes):
    generator = np.random.default_rng(0)

    def noise():
        Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    with hosting(create_app(fp32)) as app:
        assert metric(app, "hcedge_drift", absent=None) is metric(app, "hcedge_flag_rate", absent=None) is None
        labels = [post(app, meme.image.read_bytes(), meme.caption).json()["label"] for meme in memes[:60]]
        assert metric(app, "hcedge_flag_rate") == pytest.approx(np.mean(labels), abs=0.02)
        assert metric(app, "hcedge_baseline_flag_rate") == fp32.bundle.baseline.flag_rate
        assert metric(app, "hcedge_drifted", absent=None) == metric(app, "hcedge_unread_share", absent=None) == 0
        for number in range(60):
            post(app, noise(), f"invoice {number}")
        assert metric(app, "hcedge_drifted") == 1
