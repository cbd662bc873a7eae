"""Time a bundle against a stock FP32 export of the same model on ONNX Runtime, from file to score at batch 1.

    python benchmarks/stock.py MODEL BUNDLE MEMES

The stock export is `torch.onnx.export` of open_clip's towers and the head, with unpadded captions. It is one graph, and
gets hcedge's decoding and tokenizer. Runs are interleaved. The export needs the `benchmarks` extra.
"""

import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import onnxruntime
import torch

from hcedge import Classifier, Manifest, tables
from hcedge.machine import usable_cores
from hcedge_export import load_model

ROUNDS = 3


class Whole(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.clip, self.head = model.backbone.clip, model.head

    def forward(self, pixels, ids):
        clip, length = self.clip, ids.shape[1]
        x = clip.token_embedding(ids) + clip.positional_embedding[:length]
        text = clip.ln_final(clip.transformer(x, attn_mask=clip.attn_mask[:length, :length])[:, -1])
        return self.head(clip.encode_image(pixels), text).sigmoid()


def stock_scorer(model, folder):
    size, path = model.preprocessing.image_size, folder / "stock.onnx"
    example = (torch.zeros(1, 3, size, size), torch.zeros(1, 9, dtype=torch.long))
    shapes = (None, {1: torch.export.Dim("length", min=2, max=model.preprocessing.context_length - 1)})
    torch.onnx.export(
        Whole(model).eval(), example, path, input_names=["pixels", "ids"], dynamic_shapes=shapes, verbose=False
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    preprocessor, spec = model.preprocessor(), model.backbone.spec
    mean, std = np.float32(spec.mean)[:, None, None], np.float32(spec.std)[:, None, None]

    def score(meme):
        views = preprocessor.prepare(meme.image, meme.caption)
        pixels = (np.ascontiguousarray(views.pixels.transpose(0, 3, 1, 2), np.float32) / 255 - mean) / std
        return session.run(None, {"pixels": pixels, "ids": np.array(views.windows)})[0].item()

    return score


def bundle_scorer(bundle, precision):
    classifier = Classifier(bundle, "cpu", precision)
    return lambda meme: classifier.predict(meme.image, meme.caption).score


@click.command(help=__doc__)
@click.argument("model")
@click.argument("bundle")
@click.argument("memes")
@click.option("--rows", default=120, show_default=True)
def main(model, bundle, memes, rows):
    model = load_model(model)
    # The stock graph scores one view, so memes with more are left out on both sides.
    memes = [meme for meme in Manifest(memes) if len(model.preprocessor().windows(meme.caption)) == 1][:rows]
    with tempfile.TemporaryDirectory() as folder:
        routes = {"stock FP32": stock_scorer(model, Path(folder))}
        routes |= {f"hcedge {precision.upper()}": bundle_scorer(bundle, precision) for precision in ("fp32", "int8")}
        seconds, scores = {name: [] for name in routes}, {name: [] for name in routes}
        for start in list(range(0, len(memes), 20)) * ROUNDS:
            for name, score in routes.items():
                time.sleep(0.3)  # the last route's threads stop spinning
                score(memes[start - 1])
                for meme in memes[start : start + 20]:
                    began = time.perf_counter()
                    scores[name].append(score(meme))
                    seconds[name].append(time.perf_counter() - began)
    table = [("route", "median", "mean", "speed, by the means", "mean score difference")]
    for name, times in seconds.items():
        speed = statistics.mean(seconds["stock FP32"]) / statistics.mean(times)
        difference = np.abs(np.subtract(scores[name], scores["stock FP32"])).mean()
        milliseconds = (f"{1000 * average(times):.1f} ms" for average in (statistics.median, statistics.mean))
        table.append((name, *milliseconds, f"{speed:.2f}x", f"{difference:.2g}"))
    click.echo(f"{len(memes)} memes, {usable_cores()} threads, {Classifier(bundle, 'cpu').backend.hardware}")
    click.echo(tables.aligned(table))


if __name__ == "__main__":
    main()
