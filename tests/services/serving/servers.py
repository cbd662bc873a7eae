"""Starting real servers on loopback, and talking to them."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import requests
import uvicorn

TOKEN = "open-sesame"
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}


@contextmanager
def serving(bundle, *options, program=("-m", "hcedge")):
    """Run `hcedge serve` as a process of its own."""
    command = [sys.executable, *program, "serve", bundle, "--port", "0", "--device", "cpu", "--precision", "fp32"]
    environment = os.environ | {"HCEDGE_TOKEN": TOKEN}
    process = subprocess.Popen([*command, *options], stdout=-1, stderr=subprocess.STDOUT, text=True, env=environment)
    with process:
        try:
            port = int(logged(process, "Ready").rpartition(":")[2])
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, process=process)
        finally:
            process.kill()


@contextmanager
def hosting(app):
    """Run an ASGI app on a thread of this process, where a test can reach its classifier."""
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, lifespan="on"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port)
    finally:
        server.should_exit = True
        thread.join()


def logged(process, words):
    """Read the server's output up to the next line that holds these words, and return that line."""
    passed = []
    for line in process.stdout:
        if words in line:
            return line
        passed.append(line)
    raise AssertionError(f"the server ended without saying {words!r}:\n{''.join(passed)}")


def post(server, image, text="tea", route="/v1/predict", **options):
    parts = {"files": {"image": ("meme", image)}, "data": {"text": text}, "headers": AUTHORISED} | options
    return requests.post(server.url + route, timeout=30, **parts)


def get(server, route):
    return requests.get(server.url + route, headers=AUTHORISED, timeout=30)


def metric(server, name, absent=0):
    found = re.search(rf"^{re.escape(name)} (\S+)", get(server, "/metrics").text, re.MULTILINE)
    return float(found[1]) if found else absent


def raw_request(server, image, text="tea"):
    request = requests.Request("POST", server.url, files={"image": ("meme", image)}, data={"text": text}).prepare()
    headers = "".join(f"{name}: {value}\r\n" for name, value in {"Host": "x", **AUTHORISED, **request.headers}.items())
    return f"POST /v1/predict HTTP/1.1\r\n{headers}\r\n".encode() + request.body


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def read_until_closed(client):
    received = b""
    try:
        while chunk := client.recv(1 << 16):
            received += chunk
    except ConnectionResetError:
        pass
    return received


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
