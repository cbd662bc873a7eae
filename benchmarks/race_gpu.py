"""Race a bundle against PyTorch and a stock TensorRT export on a GPU, from file bytes to score.

    make race-gpu ARGS="MODEL BUNDLE test.jsonl"

It prints a Markdown table that names the hardware and the versions, and holds nothing of your memes. Every route runs
in a process of its own, first with the memes' captions and then without them. `--device cpu` only tests the script.
"""

import itertools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import click
import numpy as np

import hcedge
from hcedge.backends.survey import survey
from hcedge.bundle.index import Bundle
from hcedge.host.machine import cpu_name, usable_cores
from hcedge.reports import tables

PEERS = ("PyTorch eager", "PyTorch with CUDA graphs", "stock TensorRT")
OURS = {
    "hcedge CUDA FP16": ("cuda", "fp16"),
    "hcedge TensorRT FP16": ("tensorrt", "fp16"),
    "hcedge TensorRT INT8": ("tensorrt", "int8"),
}
PACKAGES = ("torch", "open_clip_torch", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt_rtx_cu13", "rapidocr")
PATH = click.Path(exists=True, path_type=Path)
WARM_UP = 8


@dataclass(frozen=True)
class Race:
    model: Path
    bundle: Path
    device: str
    pairs: list
    single: int
    bulk: int
    without_captions: int


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    rate: float
    setting: str
    scores: list


class Ours:
    """A classifier with its default settings."""

    def __init__(self, race, name):
        device, precision = OURS[name]
        self.classifier = hcedge.Classifier(race.bundle, device if race.device == "cuda" else "cpu", precision)
        self.setting = f"batch {self.classifier.backend.max_batch or '-'}"

    def predict(self, pair):
        return self.classifier.predict(*pair).score

    def start_bulk(self, pairs):
        for _ in self.classifier.predict_many(pairs[: WARM_UP * usable_cores()]):
            pass
        return lambda: [result.score for result in self.classifier.predict_many(pairs)]

    def close(self):
        self.classifier.close()


def measure(route, pairs, single, bulk):
    """Time the median lone call, and a bulk pass over `bulk` memes whose workers are already running."""
    seconds = []
    for pair in itertools.islice(itertools.cycle(pairs), WARM_UP + single):
        start = time.perf_counter()
        route.predict(pair)
        seconds.append(time.perf_counter() - start)
    run = route.start_bulk(list(itertools.islice(itertools.cycle(pairs), bulk)))
    start = time.perf_counter()
    scores = run()
    rate = bulk / (time.perf_counter() - start)
    return Timing(1000 * statistics.median(seconds[WARM_UP:]), rate, route.setting, scores[: len(pairs)])


def run_route(race, name):
    """Return the route's timings with and without captions. An exception stands for a timing that failed."""
    if name in OURS:
        route = Ours(race, name)
    else:
        from benchmarks.race_gpu_peers import Peer

        route = Peer(race.model, name, race.device)
    timings = [measure(route, race.pairs, race.single, race.bulk)]
    if count := race.without_captions:
        try:
            timings.append(measure(route, [(image, None) for image, _ in race.pairs], min(race.single, count), count))
        except Exception as error:
            timings.append(RuntimeError(first_line(error)))
    route.close()
    return timings


def reference_scores(race):
    from hcedge_export import load_model

    with load_model(race.model).reference(device=race.device) as reference:
        return [result.score for result in reference.predict_many(race.pairs)], reference.backend.hardware


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def table(results, expected):
    """Speeds are relative to the best peer in each column."""
    peers = [timing for name, timing in results.items() if name in PEERS]
    quickest = min((timing.milliseconds for timing in peers), default=np.nan)
    busiest = max((timing.rate for timing in peers), default=np.nan)
    yield "route", "batch 1", "speed", "bulk", "speed", "bulk setting", "mean difference"
    for name, timing in results.items():
        scores = np.array(timing.scores, float)  # A meme that was refused has no score.
        yield (
            name,
            f"{timing.milliseconds:.2f} ms",
            f"{quickest / timing.milliseconds:.2f}x",
            f"{timing.rate:,.1f}/s",
            f"{timing.rate / busiest:.2f}x",
            timing.setting,
            f"{np.nanmean(np.abs(scores - np.array(expected[: len(scores)], float))):.2g}",
        )


@click.command(help=__doc__)
@click.argument("model", type=PATH)
@click.argument("bundle", type=PATH)
@click.argument("memes", type=PATH)
@click.option("--route", "names", multiple=True, type=click.Choice([*PEERS, *OURS]), help="Only these.")
@click.option("--rows", default=1024, show_default=True, help="Use at most this many different memes.")
@click.option("--single", default=200, show_default=True, help="Memes to time one by one.")
@click.option("--bulk", default=16384, show_default=True, help="Memes to time in bulk. The list is repeated.")
@click.option("--without-captions", default=512, show_default=True, help="Memes to time with OCR, or 0.")
@click.option("--device", default="cuda", type=click.Choice(["cuda", "cpu"]), show_default=True)
def main(model, bundle, memes, names, rows, single, bulk, without_captions, device):
    listed = itertools.islice(hcedge.Manifest(memes), rows)
    pairs = [(meme.image.read_bytes(), meme.caption or "") for meme in listed]
    race = Race(model, bundle, device, pairs, single, bulk, without_captions)
    expected, hardware = in_own_process(reference_scores, race)
    titles = ["With captions", "Without captions (the peers read them with RapidOCR)"]
    results, failures = {title: {} for title in titles}, []
    for name in names or (*PEERS, *OURS):
        click.echo(f"Running {name}", err=True)
        try:
            timings = in_own_process(run_route, race, name)
        except Exception as error:  # One route that cannot run here must not cost the others' figures.
            failures.append(f"- {name} did not run. {first_line(error)}")
            continue
        for title, timing in zip(titles, timings, strict=False):
            if isinstance(timing, Exception):
                failures.append(f"- {name} did not run without captions. {timing}")
            else:
                results[title][name] = timing
    kilobytes = statistics.median(len(image) for image, _ in pairs) / 1000
    versions = [f"{found.name} {found.version}" for name in PACKAGES for found in distributions(name=name)]
    lines = [
        f"- {Bundle.read(bundle).model.backbone}, {len(pairs)} memes with a median of {kilobytes:.0f} kB",
        f"- {hardware}; {usable_cores()} cores of {cpu_name()}",
        f"- hcedge {hcedge.__version__}, Python {sys.version.split()[0]}, {', '.join(versions)}",
        *(f"- {kind}: {support}" for kind, support in survey() if kind in ("tensorrt", "cuda")),
        "- Differences are from the FP32 reference with the given captions. The peers score one view of each meme.",
    ]
    for title, timed in results.items():
        if timed:
            lines += ["", title, "", tables.markdown(list(table(timed, expected)))]
    click.echo("\n".join([*lines, "", *failures]))


if __name__ == "__main__":
    main()
