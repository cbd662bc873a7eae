"""Race a bundle against its peers on the CPU, from file bytes to score.

    make race ARGS="MODEL BUNDLE test.jsonl --data train.jsonl --plot race.svg"

The memes go in rounds, and in each round every route takes its turn: some memes one by one, then all of them in bulk.
Fidelity is that of the bulk scores. A route passes if it keeps the gate's limits: FP32's if it runs in FP32, and
otherwise INT8's. Speed is against the fastest peer that passes.

With --no-captions, OCR reads every caption. A peer has its own reader, so no gate applies, and speed is against the
fastest peer. The manifest's captions then only measure how many of their words each route reads.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np

from benchmarks.race import runner
from benchmarks.race.peers import PEERS, has_bfloat16
from benchmarks.race.readers import READERS
from benchmarks.race.runner import OURS, THEN
from hcedge import Manifest
from hcedge.bundle.index import Bundle
from hcedge.evaluation.gate import TOLERANCES, judge
from hcedge.evaluation.parity import truth_if_any
from hcedge.host.machine import cache_folder, cpu_name, usable_cores
from hcedge.inputs.ocr.agreement import word_agreement, words
from hcedge.reports import tables

ROUTES = (*PEERS, *(reader + THEN + towers for reader in READERS for towers in PEERS), *OURS)
PACKAGES = ("torch", "transformers", "optimum", "onnxruntime", "openvino", "nncf", "rapidocr")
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
    captions: list = field(default_factory=list)
    parity: object = None

    def call(self, step, *arguments):
        time.sleep(0.25)  # This lets the previous route's threads stop spinning.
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


def default_routes(index, no_captions):
    """Return the routes that this CPU and this bundle allow."""
    towers = "OpenVINO bfloat16" if has_bfloat16() else "OpenVINO FP32"
    if no_captions:
        stock, *tuned = READERS
        peers = [f"{stock}{THEN}optimum FP32", *(reader + THEN + towers for reader in tuned)]
    else:
        peers = [towers] if "SigLIP" in index.model.backbone else list(PEERS)
    held = {("cpu", variant.precision) for variant in index.variants if variant.target == "cpu"}
    held |= {("openvino", variant.precision) for variant in index.variants if variant.openvino_parity}
    ours = [name for name, choice in OURS.items() if choice in held]
    return [name for name in peers if "bfloat16" not in name or has_bfloat16()] + ours


def gate(route, reference, outputs, truth, no_captions):
    """Judge a route's scores on the memes that both it and the reference scored."""
    precision = "int8" if "INT8" in route.name or "bfloat16" in route.name else "fp32"
    scores = np.array(route.scores)
    rows = np.flatnonzero(reference.scored & ~np.isnan(scores[:, 0]))
    read = [reference.captions.get(row, "") for row in rows], [route.captions[row] for row in rows]
    return judge(
        reference.scores[rows],
        scores[rows],
        outputs,
        None if truth is None else truth[rows],
        precision=precision,
        tolerances=TOLERANCES[f"{precision}_ocr" if no_captions else precision],
        hardware=route.name,
        same_words=word_agreement(*read) if no_captions else None,
    )


def word_recall(expected, found):
    pairs = [(words(caption), words(read)) for caption, read in zip(expected, found, strict=True)]
    return sum((caption & read).total() for caption, read in pairs) / max(sum(each.total() for each, _ in pairs), 1)


def table(routes, transcriptions=None):
    """With `transcriptions`, the race had no captions."""
    rivals = [route for route in routes if route.name not in OURS and (route.passes or transcriptions is not None)]
    rivals = rivals or routes[:1]
    quickest, busiest = min(route.milliseconds for route in rivals), max(route.rate for route in rivals)
    header = ("route", "batch 1", "speed", "bulk", "speed", "workers x batch", "memory", "difference", "same decision")
    yield *header, *(("gate",) if transcriptions is None else ("word recall", "refused"))
    for route in routes:
        if transcriptions is None:
            verdict = ["passes" if route.passes else "fails"]
        else:
            refused = int(np.isnan(route.scores).any(axis=1).sum())
            verdict = [f"{word_recall(transcriptions, route.captions):.1%}", str(refused)]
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
            *verdict,
        )


@click.command(help=__doc__)
@click.argument("model", type=PATH)
@click.argument("bundle", type=PATH)
@click.argument("memes", type=PATH)
@click.option("--data", type=PATH, required=True, help="Memes for the peers' calibration and tuning.")
@click.option("--reference", type=PATH, help="The reference's saved scores. By default, it is run.")
@click.option("--route", "names", multiple=True, type=click.Choice(ROUTES), metavar="NAME", help="Only these.")
@click.option("--no-captions", is_flag=True, help="Race uploads with no caption.")
@click.option("--rows", type=int, help="Only the first so many memes.")
@click.option("--round", "round_rows", default=64, show_default=True, help="Memes in a round.")
@click.option("--single", default=16, show_default=True, help="Of those, how many are also timed one by one.")
@click.option("--practice", "warm", default=32, show_default=True, help="Memes of --data that warm each route.")
@click.option("--batch", "batch_sizes", multiple=True, default=(2, 8), show_default=True, help="Sizes that peers try.")
@click.option("--plot", type=Path, help="Draw speed against fidelity in this file.")
def main(model, bundle, memes, data, reference, names, no_captions, rows, round_rows, single, warm, batch_sizes, plot):
    index, manifest = Bundle.read(bundle), Manifest(memes)
    names = names or default_routes(index, no_captions)
    listed, truth = list(manifest)[:rows], truth_if_any(manifest, index.outputs)
    # A whole batch for every core, so that each route has loaded all that it needs in bulk before it is timed.
    practice = list(Manifest(data))[: max(warm, usable_cores() * max(batch_sizes))]
    transcriptions = [meme.caption or "" for meme in listed] if no_captions else None
    if no_captions:
        listed, practice = ([replace(meme, caption=None) for meme in part] for part in (listed, practice))
    pairs, practice = ([(meme.image.read_bytes(), meme.caption) for meme in part] for part in (listed, practice))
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
            seconds, scores, captions = route.call(runner.in_bulk, pairs[start : start + round_rows])
            route.bulk_seconds += seconds
            route.scores += scores
            route.captions += captions
    for route in routes:
        route.process.shutdown()
        route.parity = gate(route, expected, index.outputs, truth, no_captions)
    click.echo(f"{index.model.backbone}, {len(pairs)} memes, {usable_cores()} cores of {cpu_name()}")
    click.echo(", ".join(f"{name} {version(name)}" for name in PACKAGES))
    click.echo(tables.markdown(list(table(routes, transcriptions))))
    if plot:
        from benchmarks.race.plot import draw

        draw(routes, plot)


if __name__ == "__main__":
    main()
