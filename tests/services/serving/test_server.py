"""A real server process on loopback: its answers, its bounds and its signals."""

import gzip
import io
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import requests
import urllib3
from PIL import Image

from hcedge import Classifier, HcedgeError
from hcedge.serving import serve
from tests.services.serving.servers import (
    AUTHORISED,
    TOKEN,
    WITHOUT_OCR,
    connect,
    eventually,
    logged,
    metric,
    post,
    raw_request,
    read_until_closed,
    serving,
)

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def test_answers_equal_the_librarys(server, fp32, memes):
    pairs = [(meme.image.read_bytes(), meme.caption) for meme in memes[:30]]
    pairs += [(pairs[0][0], caption) for caption in (" thé 🍰\r\n茶 ", "tea and cake " * 40)]
    before = metric(server, 'hcedge_requests_total{status="200"}')
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda pair: post(server, *pair).json(), pairs))
    assert answers == [pytest.approx(result.to_dict(), abs=1e-5) for result in fp32.predict_many(pairs)]
    assert metric(server, 'hcedge_requests_total{status="200"}') == before + len(pairs)


def test_only_health_is_open(server, fp32):
    health = requests.get(f"{server.url}/health", timeout=30).json()
    assert (health["status"], health["device"], health["precision"]) == ("ready", "cpu", "fp32")
    assert health["model"] == fp32.identity
    for headers in ({}, {"Authorization": "Bearer wröng"}, {"Authorization": TOKEN}):
        assert post(server, b"", headers=headers).status_code == 401
        assert post(server, b"", route="/v1/known", headers=headers).status_code == 401
        assert requests.delete(f"{server.url}/v1/known?id=a", headers=headers, timeout=30).status_code == 401
        for page in ("metrics", "openapi.json"):
            assert requests.get(f"{server.url}/{page}", headers=headers, timeout=30).status_code == 401


def test_a_bad_request_gets_its_cause_and_the_models_name(server, memes, fp32):
    image = memes[0].image.read_bytes()
    for response, status, cause in [
        (post(server, b"junk"), 422, "not a readable image"),
        (post(server, image, "a" * 6000), 422, "caption characters"),
        (post(server, image, files={"image": (None, str(memes[0].image))}), 422, "not a path or URL"),
        (post(server, image, data={"caption": "tea"}), 422, "unknown field `caption`"),
        (post(server, image, data={"text": ["tea", "cake"]}), 422, "at most one"),
        (post(server, image, files={"image": image, "text": b"tea"}, data=None), 422, "plain field"),
        (post(server, image, files=None, data=None, json={"image": "a.png"}), 422, "no path or URL"),
        (post(server, image, files=None), 415, "multipart"),
        (post(server, bytes(2_000_000)), 413, "limit of 1 file megabytes"),
    ]:
        assert (response.status_code, cause in response.json()["error"]) == (status, True)
        assert response.json()["model"] == fp32.identity


def test_a_body_that_is_cut_anywhere_before_its_closing_boundary_is_a_400(server, pair):
    image, text = ("image", ("meme", pair[0])), ("text", "tea and cake")
    for parts in ([image, text], [text, image]):
        body, kind = urllib3.encode_multipart_formdata(parts, boundary="cut")
        options = {"files": None, "headers": AUTHORISED | {"Content-Type": kind}}
        whole = len(body.rstrip())
        for length in [*range(0, whole - 90, 97), *range(whole - 90, whole)]:
            assert post(server, None, data=body[:length], **options).status_code == 400, length
        assert post(server, None, data=body[:whole], **options).json() == post(server, pair[0], text[1]).json()


@pytest.mark.parametrize(
    ("route", "kind"),
    [
        ("/v1/predict", "multipart/form-data; boundary=b"),
        ("/v1/predict", "application/json"),
        ("/v1/predict", "image/png"),
        ("/v1/known", "image/png"),
        ("/v1/moderations", "application/json"),
        ("/v2/models/hcedge/infer", "application/octet-stream"),
    ],
)
def test_a_body_past_the_limit_is_refused_before_it_ends(server, route, kind):
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: {kind}\r\n".encode()
    body = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + bytes(1_500_000)
    packed = gzip.compress(body + bytes(10_000_000))
    for rest in (
        b"Content-Length: 1500000\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(body), body),
        b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(packed), packed[:-100]),
    ):
        with connect(server) as client:
            client.sendall(head + rest)
            assert client.recv(12) == b"HTTP/1.1 413"


def test_overload_gets_503_and_health_still_answers(server, slow_image):
    with ThreadPoolExecutor(24) as pool:
        responses = pool.map(lambda _: post(server, slow_image), range(24))
        assert requests.get(f"{server.url}/health", timeout=30).ok
        outcomes = {(response.status_code, response.headers.get("Retry-After")) for response in responses}
    assert outcomes == {(200, None), (503, "1")}


def test_costly_uploads_are_refused_and_an_ordinary_one_among_them_is_answered(server, pair):
    """Without their limits, these would take minutes or gigabytes, and `post` would time out."""
    Image.new("L", (4000, 4000)).save(jpeg := io.BytesIO(), "JPEG", progressive=True)
    data = jpeg.getvalue()[:-2]
    many_scans = data + data[data.rindex(b"\xff\xda") :] * 5000 + b"\xff\xd9"
    Image.new("1", (60_000_000, 1)).save(one_row := io.BytesIO(), "PNG")
    uploads = [(many_scans, "tea"), (one_row.getvalue(), "tea")] * 3 + [pair]
    with ThreadPoolExecutor(len(uploads)) as pool:
        statuses = list(pool.map(lambda upload: post(server, *upload).status_code, uploads))
    assert statuses == [422] * 6 + [200]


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


def test_a_request_behind_another_has_the_same_deadline(server, pair):
    request = raw_request(server, *pair)
    with ExitStack() as stack:
        cases = [(first, sent) for first in (HEALTH, request) for sent in (30, len(request) - 50)]
        clients = [stack.enter_context(connect(server)) for _ in cases]
        for client, (first, sent) in zip(clients, cases, strict=True):
            client.sendall(first + request[:sent])
        patient = stack.enter_context(connect(server))
        patient.sendall(request + request)
        assert [read_until_closed(client).count(b"HTTP/1.1 200") for client in clients] == [1] * len(cases)
        patient.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))  # It has been idle past the deadline.
        assert read_until_closed(patient).count(b"HTTP/1.1 200") == 3


def test_schemathesis_finds_no_fault(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", checks]
    options = [
        "--header",
        f"Authorization: Bearer {TOKEN}",
        "--seed",
        "0",
        "--max-examples",
        "8",
        "--phases",
        "fuzzing",
    ]
    options += ["--exclude-path-regex", "/versions/"]  # These repeat other routes.
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Tested: 14" in result.stdout) == (0, True), result.stdout + result.stderr


def test_sigterm_finishes_accepted_requests_and_nothing_sent_is_logged(bundle, slow_image):
    with serving(bundle, "--threads", "1") as server, ThreadPoolExecutor(6) as pool:
        malformed = AUTHORISED | {"Content-Type": "multipart/form-data; boundary=x"}
        assert post(server, b"", files=None, data="private", headers=malformed, params="private").status_code == 400
        responses = pool.map(lambda _: post(server, slow_image, "private"), range(6))
        eventually(lambda: metric(server, "hcedge_pending") + metric(server, "hcedge_score_count") == 6)
        server.process.send_signal(signal.SIGTERM)
        assert [response.status_code for response in responses] == [200] * 6
        assert (server.process.wait(30), server.process.stdout.read()) == (0, "")


def test_neither_a_pipelined_request_nor_an_unread_answer_blocks_shutdown(bundle, pair):
    description = f"GET /openapi.json HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()
    with serving(bundle, "--upload-seconds", "1") as server, socket.socket() as stalled, socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", server.port))
        deaf.sendall(description * 300)  # The answers are more than the sockets' buffers hold.
        process, port = psutil.Process(server.process.pid), deaf.getsockname()[1]
        assert deaf.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: not any(c.raddr and c.raddr.port == port for c in process.net_connections()))
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(HEALTH + raw_request(server, *pair)[:-50])
        assert stalled.recv(12) == b"HTTP/1.1 200"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0


def test_sigterm_ends_a_server_whose_model_is_stuck(bundle, pair):
    stuck_after_sigusr1 = """if True:
        import signal, threading
        from hcedge.inference import towers

        def stick(*_):
            towers.score_views = lambda *_: print("stuck", flush=True) or threading.Event().wait()
            print("armed", flush=True)

        signal.signal(signal.SIGUSR1, stick)
    """
    with serving(bundle, "--shutdown-seconds", "1", prelude=f"{WITHOUT_OCR}\n{stuck_after_sigusr1}") as server:
        server.process.send_signal(signal.SIGUSR1)
        logged(server.process, "armed")
        with connect(server) as client:
            client.sendall(raw_request(server, *pair))
            logged(server.process, "stuck")
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(20) == 1
        assert "requests unfinished" in server.process.stdout.read()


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


def test_a_unix_socket_alone_opens_no_port_and_needs_no_home_folder(bundle, server, tmp_path, pair):
    path, home = tmp_path / "s", tmp_path / "home"
    home.write_text("Nothing can be made under a file, even by root.")
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    environment = {name: value for name, value in os.environ.items() if name not in ("HCEDGE_CACHE", "XDG_CACHE_HOME")}
    environment |= {"HOME": str(home), "TMPDIR": str(tmp_path)}
    with serving(bundle, "--unix-socket", path, port=(), environment=environment) as alone:
        assert (psutil.Process(alone.process.pid).net_connections("inet"), path.stat().st_mode & 0o777) == ([], 0o660)
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))
            client.sendall(raw_request(server, *pair).replace(b"Host", b"Connection: close\r\nHost", 1))
            assert read_until_closed(client).endswith(post(server, *pair).content)
        alone.process.terminate()
        assert (alone.process.wait(20), path.exists()) == (0, False)


def test_a_path_that_is_in_use_is_left_alone(server, tmp_path):
    (tmp_path / "file").write_text("kept")
    with socket.socket(socket.AF_UNIX) as warming_up:
        warming_up.bind(str(tmp_path / "s"))
        for path in (server.socket, tmp_path / "s", tmp_path / "file"):
            with pytest.raises(HcedgeError, match="in use"):
                serve(lambda: pytest.fail("the path was taken"), unix_socket=path)
            assert path.exists()
