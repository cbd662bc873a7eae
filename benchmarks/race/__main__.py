"""Race a bundle against its peers on the CPU, from file bytes to score.

    make race ARGS="MODEL BUNDLE test.jsonl --data train.jsonl --plot race.svg"

The memes go in rounds, and in each round every route takes its turn: some memes one by one, then all of them in bulk.
Fidelity is that of the bulk scores. A route passes if it keeps the gate's limits for its precision.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np

from benchmarks.race import runner
from benchmarks.race.peers import PEERS
from hcedge import Manifest
from hcedge.bundle.index import Bundle
from hcedge.evaluation.gate import TOLERANCES, judge
from hcedge.evaluation.parity import truth_if_any
from hcedge.host.machine import cache_folder, cpu_name, usable_cores
from hcedge.reports import tables

ROUTES = (*PEERS, "hcedge FP32", "hcedge INT8")
PACKAGES = ("torch", "transformers", "optimum", "onnxruntime", "openvino", "nncf")
PATH = click.Path(exists=True, path_type=Path)


@dataclass
class Route:
    name: str
    process: ProcessPoolExecutor
    megabytes: float = 0
    setting: str = ""
    single: list = field(default_factory=list)
    bulk_seconds: float = 0
    scores: list = field(default_factory=list)
    parity: object = None

    def call(self, step, *arguments):
        time.sleep(0.25)  # the last route's threads stop spinning
        return self.process.submit(step, *arguments).result()

    @property
    def milliseconds(self):
        return 1000 * statistics.mean(self.single)

    @property
    def rate(self):
        return len(self.scores) / self.bulk_seconds

    @property
    def difference(self):
        return self.parity.measures["mean_difference"].value

    @property
    def passes(self):
        return not self.parity.misses


def own_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def table(routes):
    rivals = [route for route in routes if route.name in PEERS and route.passes]
    quickest, busiest = min(route.milliseconds for route in rivals), max(route.rate for route in rivals)
    yield (
        "route",
        "batch 1",
        "speed",
        "bulk",
        "speed",
        "workers x batch",
        "memory",
        "difference",
        "same decision",
        "gate",
    )
    for route in routes:
        yield (
            route.name,
            f"{route.milliseconds:.1f} ms",
            f"{quickest / route.milliseconds:.2f}x",
            f"{route.rate:#.3g}/s",
            f"{route.rate / busiest:.2f}x",
            route.setting,
            f"{route.megabytes:,.0f} MB",
            f"{route.difference:.2g}",
            f"{route.parity.measures['same_decision'].value:.1%}",
            "passes" if route.passes else "fails",
        )


@click.command(help=__doc__)
@click.argument("model", type=PATH)
@click.argument("bundle", type=PATH)
@click.argument("memes", type=PATH)
@click.option("--data", type=PATH, required=True, help="Memes for the peers' calibration and tuning.")
@click.option("--reference", type=PATH, help="The reference's saved scores. By default, it is run.")
@click.option("--route", "names", multiple=True, default=ROUTES, type=click.Choice(ROUTES), help="Only these.")
@click.option("--rows", type=int, help="Only the first so many memes.")
@click.option("--round", "round_rows", default=64, show_default=True, help="Memes in a round.")
@click.option("--single", default=16, show_default=True, help="Of those, how many are also timed one by one.")
@click.option("--batch", "batch_sizes", multiple=True, default=(2, 8), show_default=True, help="Sizes that peers try.")
@click.option("--plot", type=Path, help="Draw speed against fidelity in this file.")
def main(model, bundle, memes, data, reference, names, rows, round_rows, single, batch_sizes, plot):
    index, manifest = Bundle.read(bundle), Manifest(memes)
    listed, truth = list(manifest)[:rows], truth_if_any(manifest, index.outputs)
    pairs = [(meme.image.read_bytes(), meme.caption) for meme in listed]
    practice = list(Manifest(data).pairs())[: usable_cores() * max(batch_sizes)]
    folder = cache_folder() / "race" / index.model.towers_fingerprint[:16]
    with own_process() as process:
        expected, pixels = process.submit(
            runner.prepare, model, bundle, data, folder, names, listed, reference
        ).result()
    routes = [Route(name, own_process()) for name in names]
    for route in routes:
        route.megabytes = route.call(runner.load, route.name, bundle, folder, pixels, practice[:3])
        route.setting = route.call(runner.tune, practice, batch_sizes)
        click.echo(f"{route.name} is ready", err=True)
    for start in range(0, len(pairs), round_rows):
        for route in routes:
            route.single += route.call(runner.singly, pairs[start : start + single])
            seconds, scores = route.call(runner.in_bulk, pairs[start : start + round_rows])
            route.bulk_seconds += seconds
            route.scores += scores
    for route in routes:
        route.process.shutdown()
        precision = "int8" if "INT8" in route.name else "fp32"
        limits = {"precision": precision, "tolerances": TOLERANCES[precision], "hardware": route.name}
        route.parity = judge(
            expected, np.array(route.scores), index.outputs, None if truth is None else truth[:rows], **limits
        )
    click.echo(f"{index.model.backbone}, {len(pairs)} memes, {usable_cores()} cores of {cpu_name()}")
    click.echo(", ".join(f"{name} {version(name)}" for name in PACKAGES))
    click.echo(tables.markdown(list(table(routes))))
    if plot:
        from benchmarks.race.plot import draw

        draw(routes, plot)


if __name__ == "__main__":
    main()
