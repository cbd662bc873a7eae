"""The ASGI app around a classifier that the tests can break."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

from hcedge import Classifier
from hcedge.backends.ort import CpuBackend
from hcedge.errors import DeviceError, OutOfMemoryError
from hcedge.serving import create_app, model, serve
from tests.services.serving.servers import TOKEN, eventually, get, hosting, metric, post


@pytest.fixture(scope="module")
def app(fp32):
    with hosting(create_app(fp32)) as started:
        yield started


def break_backend(patch, fault):
    run = CpuBackend.run

    def broken(self, batches):
        if fault is not None:
            raise fault
        return {
            graph: {name: np.full_like(array, np.nan) for name, array in outputs.items()}
            for graph, outputs in run(self, batches).items()
        }

    patch.setattr(CpuBackend, "run", broken)


@pytest.mark.parametrize("token", ["", " ", "two words", "thé"])
def test_a_token_that_no_client_could_send_is_refused(fp32, token):
    with pytest.raises(ValueError, match="token"):
        create_app(fp32, token=token)
    with pytest.raises(ValueError, match="token"):
        serve(lambda: fp32, port=0, token=token)


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (None, 500),  # The scores are NaN.
        (DeviceError("the GPU fell off the bus"), 500),
        (OutOfMemoryError("the GPU is full"), 503),
        (MemoryError(), 503),
        (RuntimeError("private"), 500),
    ],
)
def test_our_own_fault_is_a_5xx_and_health_says_so_until_it_is_over(app, pair, caplog, fault, status):
    with pytest.MonkeyPatch.context() as patch:
        break_backend(patch, fault)
        response = post(app, *pair)
        assert (response.status_code, set(response.json())) == (status, {"error", "model"})
        assert post(app, b"junk").status_code == 422
        for _ in range(2):
            assert ((answer := get(app, "/health")).status_code, answer.json()["status"]) == (503, "broken")
    eventually(lambda: get(app, "/health").ok)  # No meme is sent, as behind a load balancer.
    assert "The model failed" in caplog.text
    assert "private" not in caplog.text + response.text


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
    go, run = threading.Event(), CpuBackend.run
    monkeypatch.setattr(model, "FRESH_SECONDS", 0)
    monkeypatch.setattr(model, "STALL_SECONDS", 0.4)
    monkeypatch.setattr(CpuBackend, "run", lambda *arguments: go.wait(30) and run(*arguments))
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


def test_a_server_without_a_file_of_known_memes_says_so(fp32, pair):
    with hosting(create_app(fp32, token=TOKEN)) as app:
        response = post(app, pair[0], route="/v1/known", data={"label": "1", "text": ""})
    assert (response.status_code, "--known" in response.json()["error"]) == (403, True)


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
