"""`hcedge serve` against the library: one client, 32 clients, and ten times its capacity.

    python benchmarks/serving.py BUNDLE MEMES

The server is a process of its own on loopback, and the clients share its cores. Server and library take turns.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import click
import numpy as np
import psutil
import urllib3

from hcedge import Classifier, Manifest

CLIENTS, ROUNDS = 32, 2
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def request(image, caption):
    body, kind = urllib3.encode_multipart_formdata({"image": ("meme", image), "text": caption})
    head = (
        f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def send(port, requests):
    """(status, answer, seconds) for each, on one connection. A full HTTP client would take cores from the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answers = []
    with closing(writer):
        for data in requests:
            start = time.perf_counter()
            writer.write(data)
            head = (await reader.readuntil(b"\r\n\r\n")).lower().split()
            body = await reader.readexactly(int(head[head.index(b"content-length:") + 1]))
            answers.append((int(head[1]), json.loads(body), time.perf_counter() - start))
    return answers


def timed(step, *arguments):
    start = time.perf_counter()
    return step(*arguments), time.perf_counter() - start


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
            scores[rows] = [answer["score"] for _, answer, _ in answers]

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
            megabytes.append(process.memory_info().rss / 1e6)
    elapsed = time.perf_counter() - start
    statuses = Counter(answer[0] for (answer,) in await asyncio.gather(*calls))
    checks = [answer for (answer,) in await asyncio.gather(*health)]
    click.echo(
        f"{len(calls) / elapsed:.0f} requests a second for {elapsed:.0f} s: statuses {dict(statuses)}, "
        f"/health {dict(Counter(check[0] for check in checks))} within {1000 * max(c[2] for c in checks):.0f} ms, "
        f"peak MB in each fifth {[round(part.max()) for part in np.array_split(megabytes, 5)]}"
    )


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("memes")
@click.option("--precision", default="int8", show_default=True)
@click.option("--overload-seconds", default=60, show_default=True)
def main(bundle, memes, precision, overload_seconds):
    pairs = [(image.read_bytes(), caption) for image, caption in Manifest(memes).pairs()]
    classifier = Classifier(bundle, "cpu", precision)
    classifier.backend.single_threaded()
    command = [sys.executable, "-m", "hcedge", "serve", bundle, "--port=0", "--device=cpu", f"--precision={precision}"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(line.rpartition(":")[2]) for line in process.stderr if line.startswith("Ready"))
            one_client(port, classifier, pairs)
            capacity = many_clients(port, classifier, pairs)
            if overload_seconds:
                asyncio.run(overload(port, process, pairs, 10 * capacity, overload_seconds))
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
