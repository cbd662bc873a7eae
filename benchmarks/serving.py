"""Measure `hcedge serve` under load, during reloads, and behind costly uploads.

    python benchmarks/serving.py BUNDLE MEMES [--costly FOLDER]

The part "load" compares the server with the library, for one client and for 32, and then sends ten times its capacity.
The part "routes" sends the same memes through each protocol in turn, and gives what a request costs beside its scoring.
The server is a process of its own on loopback, and the clients share its cores. The server and the library take turns.
"""

import asyncio
import base64
import itertools
import json
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import click
import numpy as np
import psutil
import tritonclient.http as triton
import urllib3

from hcedge import Classifier, Manifest

PARTS = ("routes", "load", "reloads", "costly")
CLIENTS, ROUNDS = 32, 2
RELOADS, RELOAD_CLIENTS = 10, 16
COSTLY_UPLOADS, HEAD_START_SECONDS = 8, 0.1
METRICS = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def post(path, body, kind="application/json", header=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}Content-Type: {kind}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def request(image, caption):
    parts = {"image": ("meme", image)} | ({} if caption is None else {"text": caption})
    return post("/v1/predict", *urllib3.encode_multipart_formdata(parts))


def triton_request(image, caption, *, binary):
    inputs = [
        triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([element], object), binary)
        for name, element in (("image", image), ("text", caption))
    ]
    body, length = triton.InferenceServerClient.generate_request_body(inputs)
    header = f"Inference-Header-Content-Length: {length}\r\n" if binary else ""
    return post("/v2/models/hcedge/infer", body, "application/octet-stream", header)


def in_every_route(image, caption):
    """Return each route's request. /v1/moderations always runs OCR, so it has a multipart request of its own."""
    encoded = base64.b64encode(image).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{encoded}"}}
    return {
        "multipart": request(image, caption),
        "JSON": post("/v1/predict", {"image": encoded, "text": caption}),
        "the file as the body": post(f"/v1/predict?text={quote(caption)}", image, "image/jpeg"),
        "/v2, binary": triton_request(image, caption, binary=True),
        "/v2, JSON": triton_request(encoded, caption, binary=False),
        "multipart, OCR": request(image, None),
        "/v1/moderations, OCR": post("/v1/moderations", {"input": [part]}),
    }


async def send(port, requests):
    """Return each request's (status, body, seconds). A full HTTP client would take cores from the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answers = []
    with closing(writer):
        for data in requests:
            start = time.perf_counter()
            writer.write(data)
            head = (await reader.readuntil(b"\r\n\r\n")).lower().split()
            body = await reader.readexactly(int(head[head.index(b"content-length:") + 1]))
            answers.append((int(head[1]), body, time.perf_counter() - start))
    return answers


def logged(process, *phrases):
    return next(line for line in process.stderr if any(phrase in line for phrase in phrases))


def resident_megabytes(process):
    return round(sum(member.memory_info().rss for member in (process, *process.children())) / 1e6)


def timed(step, *arguments):
    start = time.perf_counter()
    return step(*arguments), time.perf_counter() - start


def routes(port, pairs):
    """Take the server's own measure of scoring from each round trip, since scoring varies more than the routes do."""
    added = {}
    for turn, (image, caption) in enumerate(pairs):
        requests = in_every_route(image, caption or "no caption")
        names = np.random.default_rng(turn).permutation(list(requests))
        answers = asyncio.run(send(port, [METRICS, *(data for name in names for data in (requests[name], METRICS))]))
        scoring = [float(re.search(rb"hcedge_predict_seconds_sum (.+)", page)[1]) for _, page, _ in answers[::2]]
        for name, (status, body, seconds), scored in zip(names, answers[1::2], np.diff(scoring), strict=True):
            if status != 200 and b"unread_text" not in body:
                raise click.ClickException(f"{name}: {body.decode()}")
            added.setdefault(name, []).append(1000 * (seconds - scored))
    sizes = [len(image) / 1000 for image, _ in pairs]
    click.echo(f"{len(pairs)} memes, median {np.median(sizes):.0f} kB, largest {max(sizes):.0f} kB")
    for name in requests:
        more = np.subtract(added[name], added["multipart, OCR" if "OCR" in name else "multipart"])
        click.echo(
            f"{name}: median {np.median(added[name]):.2f} ms beside scoring. Over multipart: median "
            f"{np.median(more):+.2f} ms, 90th percentile {np.percentile(more, 90):+.2f} ms"
        )


def one_client(port, classifier, pairs):
    library, server = [], []
    for some in (pairs[start : start + 10] for start in range(0, 120, 10)):
        library += [timed(classifier.predict, *pair)[1] for pair in some]
        server += [seconds for *_, seconds in asyncio.run(send(port, [request(*pair) for pair in some]))]
    medians = (1000 * np.median(times) for times in (library, server, np.subtract(server, library)))
    click.echo("one client, medians: library {:.1f} ms, server {:.1f} ms, added {:.1f} ms".format(*medians))


def many_clients(port, classifier, pairs):
    async def crowd():
        waiting, scores = iter(enumerate(request(*pair) for pair in pairs)), np.full(len(pairs), np.nan)

        async def client():
            rows = []
            answers = await send(port, (rows.append(row) or data for row, data in waiting))
            scores[rows] = [json.loads(answer)["score"] for _, answer, _ in answers]

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return scores

    seconds = np.zeros(2)
    for _ in range(ROUNDS):
        expected, library = timed(lambda: [result.score for result in classifier.predict_many(pairs)])
        scores, server = timed(asyncio.run, crowd())
        seconds += library, server
    library, server = ROUNDS * len(pairs) / seconds
    click.echo(
        f"{CLIENTS} clients: predict_many {library:.1f}/s, server {server:.1f}/s ({server / library:.0%}), "
        f"largest score difference {np.abs(np.subtract(scores, expected)).max():.2g}"
    )
    return server


async def overload(port, process, pairs, rate, seconds):
    requests, calls, health, megabytes = [request(*pair) for pair in pairs], [], [], []
    start = time.perf_counter()
    for number in range(int(rate * seconds)):
        await asyncio.sleep(start + number / rate - time.perf_counter())
        calls.append(asyncio.create_task(send(port, [requests[number % len(requests)]])))
        if number % int(rate / 2) == 0:
            health.append(asyncio.create_task(send(port, [HEALTH])))
            megabytes.append(resident_megabytes(process))
    elapsed = time.perf_counter() - start
    statuses = Counter(answer[0] for (answer,) in await asyncio.gather(*calls))
    checks = [answer for (answer,) in await asyncio.gather(*health)]
    click.echo(
        f"{len(calls) / elapsed:.0f} requests a second for {elapsed:.0f} s: statuses {dict(statuses)}, "
        f"/health {dict(Counter(check[0] for check in checks))} within {1000 * max(c[2] for c in checks):.0f} ms, "
        f"peak MB in each fifth {[round(part.max()) for part in np.array_split(megabytes, 5)]}"
    )


async def reloads(port, process, pairs):
    """Send SIGHUP again and again while clients keep the server busy."""
    requests, megabytes, seconds = itertools.cycle([request(*pair) for pair in pairs]), [], []
    clients = [
        asyncio.create_task(send(port, itertools.takewhile(lambda _: len(seconds) < RELOADS, requests)))
        for _ in range(RELOAD_CLIENTS)
    ]
    for _ in range(RELOADS):
        start = time.perf_counter()
        process.send_signal(signal.SIGHUP)
        if not (line := await asyncio.to_thread(logged, process, "Reloaded", "reload failed")).startswith("Reloaded"):
            raise click.ClickException(line)
        seconds.append(time.perf_counter() - start)
        megabytes.append(resident_megabytes(process))
    answers = [answer for client in await asyncio.gather(*clients) for answer in client]
    click.echo(
        f"{RELOADS} reloads under {RELOAD_CLIENTS} clients: statuses {dict(Counter(answer[0] for answer in answers))}, "
        f"slowest answer {max(answer[2] for answer in answers):.1f} s, median reload {np.median(seconds):.1f} s, "
        f"MB after each {megabytes}"
    )


async def costly(port, process, pairs, files):
    """Time an ordinary request behind uploads that are costly to decode or read, then stop the server among them."""

    async def start(images):
        calls = [asyncio.create_task(send(port, [request(image, None)])) for image in images]
        await asyncio.sleep(HEAD_START_SECONDS)
        return calls

    for file in files:
        calls = await start([file.read_bytes()] * COSTLY_UPLOADS)
        ((status, _, seconds),) = await send(port, [request(*pairs[0])])
        statuses = Counter(answer[0] for (answer,) in await asyncio.gather(*calls))
        click.echo(f"behind {COSTLY_UPLOADS} x {file.name} {dict(statuses)}: status {status} in {seconds:.2f} s")
    calls = await start(itertools.islice(itertools.cycle(map(Path.read_bytes, files)), COSTLY_UPLOADS))
    unanswered = sum(not call.done() for call in calls)
    process.terminate()
    status, seconds = await asyncio.to_thread(timed, process.wait)
    statuses = Counter(answer[0] for (answer,) in await asyncio.gather(*calls))
    click.echo(f"SIGTERM with {unanswered} unanswered {dict(statuses)}: exit status {status} in {seconds:.2f} s")


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("memes")
@click.option("--precision", default="int8", show_default=True)
@click.option("--only", multiple=True, type=click.Choice(PARTS), help="Run this part. By default, all are run.")
@click.option("--route-memes", default=60, show_default=True, help="How many memes go through each route.")
@click.option("--overload-seconds", default=60, show_default=True, help="0 leaves the overload out.")
@click.option("--costly", "folder", type=click.Path(exists=True, path_type=Path), help="A folder of costly images.")
def main(bundle, memes, precision, only, route_memes, overload_seconds, folder):
    pairs, parts = [(image.read_bytes(), caption) for image, caption in Manifest(memes).pairs()], only or PARTS
    command = [sys.executable, "-m", "hcedge", "serve", bundle, "--port=0", "--device=cpu", f"--precision={precision}"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(logged(process, "Ready").rpartition(":")[2])
            if "routes" in parts:
                routes(port, pairs[:route_memes])
            if "load" in parts:
                with Classifier(bundle, "cpu", precision) as classifier:
                    classifier.warm_up()
                    one_client(port, classifier, pairs)
                    capacity = many_clients(port, classifier, pairs)
                if overload_seconds:
                    asyncio.run(overload(port, process, pairs, 10 * capacity, overload_seconds))
            if "reloads" in parts:
                asyncio.run(reloads(port, process, pairs))
            if "costly" in parts and folder:
                asyncio.run(costly(port, process, pairs, sorted(folder.iterdir())))
        finally:
            if process.is_running():
                process.terminate()


if __name__ == "__main__":
    main()
