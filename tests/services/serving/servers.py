"""Starting real servers on loopback, and talking to them."""

import base64
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import jsonschema
import requests
import uvicorn

from hcedge.serving.openapi import describe
from hcedge.serving.protocols import ROUTES
from hcedge.serving.tokens import Tokens

TOKEN = "open-sesame"
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}
DESCRIPTION = describe(ROUTES, Tokens(TOKEN, None))
WITHOUT_OCR = "import sys; sys.modules['rapidocr'] = None"  # Its models take most of a server's start.


@contextmanager
def serving(bundle, *options, prelude=WITHOUT_OCR, port=("--port", "0"), environment=None):
    """Run `hcedge serve` as a process of its own, after the Python code in `prelude`."""
    program = f"{prelude}\nfrom hcedge.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", bundle, *port, "--device", "cpu", "--precision", "fp32"]
    environment = (environment or os.environ) | {"HCEDGE_TOKEN": TOKEN}
    process = subprocess.Popen([*command, *options], stdout=-1, stderr=subprocess.STDOUT, text=True, env=environment)
    with process:
        try:
            url = logged(process, "Ready").split()[-1]
            yield SimpleNamespace(url=url, port=urlsplit(url).port, process=process)
        finally:
            process.kill()


@contextmanager
def hosting(app):
    """Run an ASGI app on a thread of this process, where a test can reach its classifier."""
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, lifespan="on"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started or not thread.is_alive())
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


def send(server, method, route, **options):
    """Every answer that a test gets is also checked against the OpenAPI description."""
    response = requests.request(method, server.url + route, timeout=30, **{"headers": AUTHORISED} | options)
    if operation := DESCRIPTION["paths"].get(urlsplit(route).path, {}).get(method.lower()):
        answers, kind = operation["responses"], response.headers["Content-Type"].partition(";")[0]
        answer = answers.get(str(response.status_code)) or answers[f"{response.status_code // 100}XX"]
        schema = answer["content"][kind]["schema"] | {"components": DESCRIPTION["components"]}
        if kind == "application/json":
            jsonschema.Draft202012Validator(schema).validate(response.json())
    return response


def post(server, image, text="tea", route="/v1/predict", **options):
    return send(server, "POST", route, **{"files": {"image": ("meme", image)}, "data": {"text": text}} | options)


def get(server, route, **options):
    return send(server, "GET", route, **options)


def outcome(response):
    return response.status_code, response.json().get("code")


def encoded(image):
    return base64.b64encode(image).decode()


def image_part(image):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}"}}


def tensor(name, *elements):
    data = [encoded(element) if isinstance(element, bytes) else element for element in elements]
    return {"name": name, "datatype": "BYTES", "shape": [len(data)], "data": data}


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


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
