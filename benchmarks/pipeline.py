"""Measure the host's side of the GPU path, against a simulated device that sleeps for an H200's measured costs.

    python -m benchmarks.pipeline BUNDLE SMALL_MEMES FULL_SIZE_MEMES

Only the bundle's tokenizer, settings and signatures are used, and the memes need captions. No figure that this prints
comes from a GPU.
"""

import itertools
import multiprocessing
import os
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import msgspec
import numpy as np

from hcedge import Limits, Manifest
from hcedge.backends import Backend
from hcedge.bundle.index import Bundle
from hcedge.host.machine import cpu_name, usable_cores
from hcedge.inference.decoders import ENVIRONMENT
from hcedge.inference.predictor import Predictor
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.reports import tables

LARGEST_BATCH = 128
BATCHES = (1, 8, LARGEST_BATCH)
# Release 0.1.0's FP16 towers on an H200 under the CUDA provider, in milliseconds at each of BATCHES.
COSTS = {
    "ViT-B/32": {"image": (1.8, 2.0, 5.8), "text": (1.9, 2.0, 2.7)},
    "ViT-L/14": {"image": (3.6, 7.6, 95.0), "text": (2.0, 2.0, 3.8)},
}
FILES = 256
PATH = click.Path(exists=True, path_type=Path)


class SimulatedGpu(Backend):
    """Runs one graph at a time, in the order of submission. Its copies in and out are real, as a GPU backend's are."""

    hardware, max_batch = "a simulated H200", LARGEST_BATCH

    def __init__(self, signatures, costs):
        self.signatures, self.workers, self._costs = signatures, usable_cores(), costs
        self.frames_in_runs, self._free_at, self._buffers = [], 0.0, {}

    def submit(self, name, batch):
        key = (name, *batch.shapes.values())
        if key not in self._buffers:
            shapes = self.signatures[name].output_shapes(batch.shapes)
            self._buffers[key] = batch.arrays(), {output: np.ones(shape, "f4") / 2 for output, shape in shapes.items()}
        pinned, outputs = self._buffers[key]
        batch.write(pinned)
        if name == "image":
            self.frames_in_runs.append(len(batch.rows["pixels"]))
        cost = np.interp(key[1][0], BATCHES, self._costs[name]) / 1000 if name in self._costs else 0
        done = self._free_at = max(self._free_at, time.perf_counter()) + cost

        def wait():
            if (left := done - time.perf_counter()) > 0:
                time.sleep(left)
            return {output: array.copy() for output, array in outputs.items()}

        return wait

    def close(self):
        self._buffers.clear()


def decode_all(preprocessor, pairs, count, start_at):
    """Prepare memes and throw them away. Returns the time at which that ended."""
    preprocessor.prepare(*pairs[0])
    time.sleep(max(start_at - time.monotonic(), 0))
    for pair in itertools.islice(itertools.cycle(pairs), count):
        preprocessor.prepare(*pair)
    return time.monotonic()


def decoders_rate(pool, preprocessor, pairs, count):
    """Return the rate of one process on each core, with the files in its memory and nothing sent back."""
    cores, start_at = usable_cores(), time.monotonic() + 0.5
    ends = [pool.submit(decode_all, preprocessor, pairs, count // cores, start_at) for _ in range(cores)]
    return sum(count // cores / (end.result() - start_at) for end in ends)


def in_bulk(predictor, pairs, count):
    """Return the memes a second, and the main process's CPU time for each in milliseconds, over all its threads."""
    start, busy = time.perf_counter(), time.process_time()
    for result in predictor.predict_many(itertools.islice(itertools.cycle(pairs), count)):
        assert result.error is None, result.error
    return count / (time.perf_counter() - start), 1000 * (time.process_time() - busy) / count


def bulk_row(pool, predictor, model, label, pairs, seconds, rounds):
    device, preprocessor = predictor.backend, predictor.preprocessor
    memes = [preprocessor.prepare(*pair) for pair in pairs]
    rows = {"image": sum(len(meme.pixels) for meme in memes), "text": sum(len(meme.windows) for meme in memes)}
    device_rate = 1000 * len(pairs) / sum(rows[name] * COSTS[model][name][-1] / LARGEST_BATCH for name in rows)
    with predictor:
        count = round(seconds * in_bulk(predictor, pairs, 2 * FILES)[0])
        count = round(seconds * in_bulk(predictor, pairs, count // 2)[0])
        device.frames_in_runs.clear()
        turns = [
            (decoders_rate(pool, preprocessor, pairs, count // 2), *in_bulk(predictor, pairs, count))
            for _ in range(rounds)
        ]
    decoding, rate, host = map(statistics.median, zip(*turns, strict=True))
    share = statistics.median(rate / min(decoding, device_rate) for decoding, rate, _ in turns)
    usual = Counter(device.frames_in_runs).most_common(1)[0][0]
    figures = (f"{value:,.0f}/s" for value in (decoding, device_rate, rate))
    return model, label, *figures, f"{share:.0%}", str(usual), f"{host:.3f} ms"


def alone(predictors, pairs, rounds):
    """Return each predictor's milliseconds for a lone call. The first round only warms up."""
    seconds = [[] for _ in predictors]
    for _, (predictor, times) in itertools.product(range(rounds + 1), zip(predictors, seconds, strict=True)):
        start = time.perf_counter()
        for pair in pairs:
            predictor.predict(*pair)
        times.append(time.perf_counter() - start)
    return [1000 * statistics.median(times[1:]) / len(pairs) for times in seconds]


def read_pairs(manifest):
    return [(meme.image.read_bytes(), meme.caption) for meme in itertools.islice(Manifest(manifest), FILES)]


@click.command(help=__doc__)
@click.argument("bundle", type=PATH)
@click.argument("small", type=PATH)
@click.argument("full_size", type=PATH)
@click.option("--variant", "chosen", default="nvidia-fp16", show_default=True, help="Whose preprocessing to use.")
@click.option("--seconds", default=4.0, show_default=True, help="The length of one timing.")
@click.option("--rounds", default=3, show_default=True, help="The median of this many timings is given.")
def main(bundle, small, full_size, chosen, seconds, rounds):
    index = Bundle.read(bundle)
    (variant,) = (variant for variant in index.variants if variant.name == chosen)
    signatures = {name: graph.signature for name, graph in variant.graphs.items()}
    preprocessor = Preprocessor.for_variant(bundle, index, variant, None, Limits(), 1)
    memes = {"small": read_pairs(small), "full-size": read_pairs(full_size)}
    click.echo(f"A simulated H200 on {usable_cores()} cores of {cpu_name()}")
    settings = msgspec.structs.replace(preprocessor.settings, find_views=False)
    plain = replace(preprocessor, settings=settings, fast_resize=False, reduced_decoding=False)

    def simulated(costs, preprocessor=preprocessor):
        return Predictor("simulated", preprocessor, SimulatedGpu(signatures, costs), index.outputs)

    fast, slow = alone([simulated({}), simulated({}, plain)], memes["full-size"], rounds)
    click.echo(f"The host's time for one full-size meme is {fast:.2f} ms.")
    click.echo(f"With Pillow's resize and no search for views it is {slow:.2f} ms, or {slow / fast:.2f}x that.\n")
    rows = [("model", "memes", "decoders", "device", "hcedge", "share", "usual run", "main process, a meme")]
    os.environ.update(ENVIRONMENT)
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        for model, label in (("ViT-B/32", "small"), ("ViT-B/32", "full-size"), ("ViT-L/14", "small")):
            rows.append(bulk_row(pool, simulated(COSTS[model]), model, label, memes[label], seconds, rounds))
    click.echo(tables.markdown(rows))


if __name__ == "__main__":
    main()
