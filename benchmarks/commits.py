"""Compare this checkout's speed with an earlier commit's, on one bundle.

    python -m benchmarks.commits COMMIT BUNDLE MEMES [--memes 64] [--rounds 3]

Each side has a process and a server of its own, and the two take turns. The earlier commit's dependencies must be
installed. A ratio is the median over the rounds of the earlier time divided by today's, so above 1 is faster now.
"""

import http.client
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import click
import urllib3

from hcedge import Manifest
from hcedge.reports import tables

CLIENTS = 8
LIBRARY = """
import json, pathlib, sys, time, hcedge
classifier = hcedge.Classifier(sys.argv[1], "cpu")
classifier.warm_up()
for line in sys.stdin:
    together, listed = json.loads(line)
    pairs = [(pathlib.Path(path).read_bytes(), caption) for path, caption in listed]
    start = time.perf_counter()
    if together:
        list(classifier.predict_many(pairs))
    else:
        for pair in pairs:
            try:
                classifier.predict(*pair)
            except hcedge.InputError:
                pass
    print(time.perf_counter() - start, flush=True)
"""


class Side:
    def __init__(self, source, bundle, processes):
        def start(*arguments, **pipes):
            environment = os.environ | {"PYTHONPATH": str(source)}
            process = subprocess.Popen([sys.executable, *arguments], cwd=source, env=environment, text=True, **pipes)
            processes.enter_context(process)
            processes.callback(process.terminate)
            return process

        self.scorer = start("-c", LIBRARY, bundle, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        server = start("-m", "hcedge", "serve", bundle, "--port", "0", "--device", "cpu", stderr=subprocess.PIPE)
        self.port = int(next(line for line in server.stderr if "Ready on" in line).rpartition(":")[2])

    def library(self, pairs, *, together):
        print(json.dumps([together, pairs]), file=self.scorer.stdin, flush=True)
        return float(self.scorer.stdout.readline())

    def server(self, pairs, *, clients):
        def send(forms):
            with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
                for body, kind in forms:
                    connection.request("POST", "/v1/predict", body, {"Content-Type": kind})
                    answer = connection.getresponse()
                    assert answer.read() and answer.status in (200, 422)

        forms = [
            urllib3.encode_multipart_formdata(
                {"image": ("a", Path(path).read_bytes())} | ({"text": text} if text else {})
            )
            for path, text in pairs
        ]
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(send, (forms[client::clients] for client in range(clients))))
        return time.perf_counter() - start


WAYS = {
    "batch 1": partial(Side.library, together=False),
    "bulk": partial(Side.library, together=True),
    "server, one client": partial(Side.server, clients=1),
    f"server, {CLIENTS} clients": partial(Side.server, clients=CLIENTS),
}


def compare(way, sides, pairs, rounds):
    for side in sides:
        way(side, pairs[:20])
    times = [{side: way(side, pairs) for side in sides[:: (-1) ** turn]} for turn in range(rounds)]
    medians = (1000 * statistics.median(turn[side] for turn in times) / len(pairs) for side in sides)
    ratio = statistics.median(turn[sides[0]] / turn[sides[1]] for turn in times)
    return *(f"{median:.1f} ms" for median in medians), f"{ratio:.2f}x"


@click.command(help=__doc__)
@click.argument("commit")
@click.argument("bundle", type=click.Path(exists=True, resolve_path=True))
@click.argument("manifest")
@click.option("--memes", default=64)
@click.option("--rounds", default=3, help="With captions, there are three times as many.")
def main(commit, bundle, manifest, memes, rounds):
    here = Path(__file__).parents[1]
    given = [(str(meme.image.resolve()), meme.caption) for meme in itertools.islice(Manifest(manifest), memes)]
    table = [("captions", "way", f"{commit}, a meme", "now", "speed")]
    with tempfile.TemporaryDirectory() as earlier, ExitStack() as processes:
        archive = subprocess.check_output(["git", "archive", commit], cwd=here)
        subprocess.run(["tar", "x"], cwd=earlier, input=archive, check=True)
        sides = [Side(source, bundle, processes) for source in (earlier, here)]
        for captions, pairs, turns in (("given", given, 3 * rounds), ("read", [(p, None) for p, _ in given], rounds)):
            table += [(captions, name, *compare(way, sides, pairs, turns)) for name, way in WAYS.items()]
    click.echo(tables.aligned(table))


if __name__ == "__main__":
    main()
