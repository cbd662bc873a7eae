"""A bundle's `cpu-int8` against a stock FP32 export of the same open_clip towers, from file to score at batch 1.

    python benchmarks/stock_export.py MODEL BUNDLE MEMES

This is the race for SigLIP, whose towers `make race` cannot convert. The stock export is `torch.onnx.export`, run on
ONNX Runtime with hcedge's tokenizer, exact decoding and head. The two routes take turns, meme by meme.
"""

import itertools
import time
from pathlib import Path

import click
import numpy as np

from hcedge import Classifier, Manifest
from hcedge.backends import Backend
from hcedge.backends.ort import open_session
from hcedge.host.machine import cache_folder
from hcedge.inference.predictor import Predictor
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.reports import tables

PIXEL_MEAN = PIXEL_DEVIATION = 127.5  # SigLIP's


def export_towers(model, folder):
    import torch

    from hcedge_export import load_model

    backbone = load_model(model).backbone
    image, text = backbone.spec.architecture.vision_cfg, backbone.spec.architecture.text_cfg
    examples = {
        "image": (backbone.clip.visual, torch.zeros(2, 3, image.image_size, image.image_size)),
        "text": (backbone.clip.text, torch.ones(2, text.context_length, dtype=torch.long)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (tower, example) in examples.items():
        path, axes = folder / f"{name}.onnx", {"input": {0: "batch"}}
        torch.onnx.export(tower, (example,), path, input_names=["input"], dynamic_axes=axes, dynamo=False)
    (folder / "done").touch()


class Stock(Backend):
    hardware, workers, max_batch = "stock FP32 export", 1, None

    def __init__(self, folder, ours, threads):
        self.signatures, self._ours = ours.signatures, ours
        self._towers = {name: open_session(folder / f"{name}.onnx", threads) for name in ("image", "text")}

    def submit(self, name, batch):
        if name == "head":
            return self._ours.submit(name, batch)
        outputs = self._run(name, batch.arrays())
        return lambda: outputs

    def close(self):
        self._towers = {}

    def _run(self, name, batch):
        if name == "text":
            values = batch["token_ids"].astype(np.int64)
        else:
            values = np.ascontiguousarray(batch["pixels"].transpose(0, 3, 1, 2), np.float32)
            values = (values - PIXEL_MEAN) / PIXEL_DEVIATION
        return {"features": self._towers[name].run(None, {"input": values})[0]}


@click.command(help=__doc__)
@click.argument("model")
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.argument("memes")
@click.option("--count", default=32, show_default=True, help="How many memes to time.")
@click.option("--threads", type=int, help="By default, every core.")
def main(model, bundle, memes, count, threads):
    ours = Classifier(bundle, "cpu", "int8", threads)
    folder = cache_folder() / "stock-exports" / ours.bundle.model.towers_fingerprint
    if not (folder / "done").exists():
        export_towers(model, folder)
    exact = Preprocessor(ours.bundle.preprocessing, ours.preprocessor.tokenizer, ours.preprocessor.limits)
    routes = [Predictor(Stock.hardware, exact, Stock(folder, ours.backend, threads), ours.outputs), ours]
    pairs = list(itertools.islice(Manifest(memes).pairs(), count))
    seconds, scores = np.zeros((2, len(routes), len(pairs)))
    for row in (0, *range(len(pairs))):  # the first meme also warms both routes
        for index, route in enumerate(routes):
            start = time.perf_counter()
            scores[index, row] = route.predict(*pairs[row]).score
            seconds[index, row] = time.perf_counter() - start
    table = [("route", "median", "speed", "mean score difference")]
    for route, median, its_scores in zip(routes, np.median(seconds, axis=1), scores, strict=True):
        speed, difference = np.median(seconds[0]) / median, np.abs(its_scores - scores[0]).mean()
        table.append((route.variant, f"{1000 * median:.0f} ms", f"{speed:.2f}x", f"{difference:.4f}"))
    click.echo(f"{len(pairs)} memes on {ours.backend.hardware}\n\n{tables.markdown(table)}")


if __name__ == "__main__":
    main()
