"""A real server process on loopback."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import requests
from PIL import Image

from hcedge import Classifier, HcedgeError
from hcedge.serving import serve

TOKEN = "open-sesame"
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}


@contextmanager
def serving(bundle, *options):
    command = [sys.executable, "-m", "hcedge", "serve", bundle, "--port", "0", "--device", "cpu", "--precision", "fp32"]
    environment = os.environ | {"HCEDGE_TOKEN": TOKEN}
    process = subprocess.Popen([*command, *options], stdout=-1, stderr=subprocess.STDOUT, text=True, env=environment)
    with process:
        try:
            url = next(line.split()[-1] for line in process.stdout if line.startswith("Ready"))
            yield SimpleNamespace(url=url, port=int(url.rpartition(":")[2]), process=process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle, "--limit", "file_megabytes=1", "--upload-seconds", "2", "--max-pending", "8") as started:
        yield started


def post(server, image, text="tea", **options):
    parts = {"files": {"image": ("meme", image)}, "data": {"text": text}, "headers": AUTHORISED} | options
    return requests.post(f"{server.url}/v1/predict", timeout=30, **parts)


def metric(server, name):
    page = requests.get(f"{server.url}/metrics", headers=AUTHORISED, timeout=30).text
    return float((re.search(rf"^{re.escape(name)} (\S+)", page, re.MULTILINE) or (0, 0))[1])


def raw_request(server, image, text="tea"):
    request = requests.Request("POST", server.url, files={"image": ("meme", image)}, data={"text": text}).prepare()
    headers = "".join(f"{name}: {value}\r\n" for name, value in {"Host": "x", **AUTHORISED, **request.headers}.items())
    return f"POST /v1/predict HTTP/1.1\r\n{headers}\r\n".encode() + request.body


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def slow_image():
    """A small file that takes long to decode."""
    Image.new("1", (5000, 5000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_answers_equal_the_librarys(server, fp32, memes):
    pairs = [(meme.image.read_bytes(), meme.caption) for meme in memes[:30]]
    pairs += [(pairs[0][0], caption) for caption in ("", " thé 🍰\r\n茶 ", "tea and cake " * 40)]
    before = metric(server, 'hcedge_requests_total{status="200"}')
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda pair: post(server, *pair).json(), pairs))
    assert answers == [pytest.approx(result.to_dict(), abs=1e-5) for result in fp32.predict_many(pairs)]
    assert metric(server, 'hcedge_requests_total{status="200"}') == before + len(pairs)


def test_without_a_caption_ocr_reads_one(server, memes):
    assert "text" in post(server, memes[0].image.read_bytes(), None).json()


def test_only_health_is_open(server, fp32):
    health = requests.get(f"{server.url}/health", timeout=30).json()
    assert (health["bundle"], health["device"], health["precision"]) == (fp32.identity, "cpu", "fp32")
    for headers in ({}, {"Authorization": "Bearer wröng"}, {"Authorization": TOKEN}):
        assert post(server, b"", headers=headers).status_code == 401
        for page in ("metrics", "openapi.json"):
            assert requests.get(f"{server.url}/{page}", headers=headers, timeout=30).status_code == 401


def test_a_bad_request_gets_its_cause(server, memes):
    image = memes[0].image.read_bytes()
    for response, status, cause in [
        (post(server, b"junk"), 422, "not a readable image"),
        (post(server, image, "a" * 6000), 422, "caption characters"),
        (post(server, image, files={"image": (None, str(memes[0].image))}), 422, "not a path or URL"),
        (post(server, image, data={"caption": "tea"}), 422, "no others"),
        (post(server, image, data={"text": ["tea", "cake"]}), 422, "at most one"),
        (post(server, image, files=None, data=None, json={"image": "a.png"}), 415, "multipart"),
        (post(server, bytes(2_000_000)), 413, "limit of 1 file megabytes"),
    ]:
        assert (response.status_code, cause in response.json()["error"]) == (status, True)


def test_the_size_limit_holds_while_a_body_of_unknown_length_arrives(server):
    head, _, body = raw_request(server, bytes(1_500_000)).partition(b"\r\n\r\n")
    with connect(server) as client:  # the last chunk never comes
        client.sendall(re.sub(rb"Content-Length: \d+", b"Transfer-Encoding: chunked", head) + b"\r\n\r\n")
        client.sendall(b"%x\r\n%s\r\n" % (len(body), body))
        assert client.recv(12) == b"HTTP/1.1 413"


def test_overload_gets_503_and_health_still_answers(server, slow_image):
    with ThreadPoolExecutor(24) as pool:
        responses = pool.map(lambda _: post(server, slow_image), range(24))
        assert requests.get(f"{server.url}/health", timeout=30).ok
        outcomes = {(response.status_code, response.headers.get("Retry-After")) for response in responses}
    assert outcomes == {(200, None), (503, "1")}


def test_uploads_share_a_bound_on_memory(server):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(connect(server)).sendall(raw_request(server, bytes(1_000_000))[:-9])
        eventually(lambda: metric(server, "hcedge_upload_bytes") > 4e6)
        assert post(server, bytes(900_000)).status_code == 503
    eventually(lambda: metric(server, "hcedge_upload_bytes") == 0)


def test_slow_and_vanishing_clients_leak_nothing(server, slow_image, memes):
    process, request = psutil.Process(server.process.pid), raw_request(server, slow_image)
    before = process.num_fds()
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(server)) for _ in range(3)]
        for client, sent in zip(stalled, (0, 30, len(request) - 50), strict=True):
            client.sendall(request[:sent])
        for sent in (len(request) - 50, len(request)) * 4:
            with connect(server) as client:
                client.sendall(request[:sent])
        assert [client.recv(1) for client in stalled] == [b""] * 3
    eventually(lambda: metric(server, "hcedge_pending") + metric(server, "hcedge_upload_bytes") == 0)
    eventually(lambda: process.num_fds() <= before)
    assert metric(server, 'hcedge_requests_total{status="499"}') >= 5
    assert post(server, memes[0].image.read_bytes()).ok


def test_schemathesis_finds_no_fault(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", checks]
    options = ["--header", f"Authorization: Bearer {TOKEN}", "--seed", "0", "--max-examples", "100"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Tested: 3" in result.stdout) == (0, True), result.stdout + result.stderr


def test_sigterm_finishes_accepted_requests_and_nothing_sent_is_logged(bundle, slow_image):
    with serving(bundle, "--threads", "1") as server, ThreadPoolExecutor(6) as pool:
        malformed = AUTHORISED | {"Content-Type": "multipart/form-data; boundary=x"}
        assert post(server, b"", files=None, data="private", headers=malformed, params="private").status_code == 400
        responses = pool.map(lambda _: post(server, slow_image, "private"), range(6))
        eventually(lambda: metric(server, "hcedge_pending") + metric(server, "hcedge_score_count") == 6)
        server.process.send_signal(signal.SIGTERM)
        assert [response.json()["views"] for response in responses] == [1] * 6
        assert (server.process.wait(30), server.process.stdout.read()) == (0, "")


def test_a_public_address_needs_a_token_or_an_opt_out(cli, bundle, tmp_path, monkeypatch):
    monkeypatch.delenv("HCEDGE_TOKEN", raising=False)
    assert "--no-auth" in cli("serve", bundle, "--host", "0.0.0.0", status=2).stderr
    (tmp_path / "token").write_text("\n")
    assert "not empty" in cli("serve", bundle, "--token-file", tmp_path / "token", status=2).stderr


def test_it_listens_on_loopback_and_names_a_busy_port(server, bundle):
    listening = [c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    with pytest.raises(HcedgeError, match="cannot listen"):
        serve(lambda: Classifier(bundle), port=server.port)
