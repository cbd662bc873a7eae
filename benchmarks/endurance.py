"""Measure the memory and time of `hcedge predict` on a short and a long manifest, and how soon it refuses a meme.

    python benchmarks/endurance.py BUNDLE DATA

The mix draws on every image under DATA and every caption in its manifests, with some long captions and bad rows.
Refusals are timed with the process's data segment capped at 2 GB. Linux only.
"""

import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import psutil
from PIL import Image

from hcedge import Classifier, InputError, Manifest
from hcedge.reports import tables


def write_mix(path, data, rows):
    rng = random.Random(0)
    folders = [sorted(folder.iterdir()) for folder in (*data.glob("*/img"), *data.glob("formats/*"))]
    captions = [meme.caption for manifest in sorted(data.glob("*/*.jsonl")) for meme in Manifest(manifest)]
    with path.open("w") as file:
        for row in range(rows):
            image = "missing.png" if row % 97 == 0 else rng.choice(rng.choice(folders)).resolve()
            text = " ".join(rng.sample(captions, 5 if row % 50 == 0 else 1)) + f" {row}"
            print(json.dumps({"id": row, "img": str(image), "text": text}), file=file)


def watch(bundle, manifest):
    """Run `hcedge predict`, and return its seconds and its resident megabytes, sampled twice a second."""
    start, samples = time.perf_counter(), []
    process = psutil.Popen([sys.executable, "-m", "hcedge", "-q", "predict", bundle, manifest, "-o", f"{manifest}.out"])
    while process.poll() is None:
        samples.append(process.memory_info().rss / 1e6)
        time.sleep(0.5)
    return time.perf_counter() - start, samples


def oversized(folder):
    """Write a meme past each limit, and return them by name."""

    def gif(name, size, count):
        Image.new("P", size).save(folder / name)
        data = (folder / name).read_bytes()
        frame = data.index(b",\0\0\0\0")
        (folder / name).write_bytes(data[:frame] + data[frame:-1] * count + b";")
        return folder / name

    with (folder / "large.png").open("wb") as file:
        file.truncate(5 * 10**9)
    Image.new("1", (12_000, 12_000)).save(folder / "wide.png")
    Image.new("1", (40_000, 40_000)).save(folder / "vast.png")
    Image.new("1", (70_000_000, 1)).save(folder / "row.png")
    Image.new("1", (1, 10_000_000)).save(folder / "column.png")
    Image.new("L", (9000, 9000)).save(folder / "scans.jpg", progressive=True)
    jpeg = (folder / "scans.jpg").read_bytes()
    (folder / "scans.jpg").write_bytes(jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 600 + jpeg[-2:])
    (folder / "pieces.jpg").write_bytes(jpeg[:20] + bytes(50_000_000) + jpeg[20:])
    return {
        "70,000,000 x 1 pixels": (folder / "row.png", ""),
        "1 x 10,000,000 pixels": (folder / "column.png", ""),
        "606 scans of 81 megapixels": (folder / "scans.jpg", ""),
        "50 MB of padding in a JPEG's header": (folder / "pieces.jpg", ""),
        "a 5 GB file": (folder / "large.png", ""),
        "144 megapixels": (folder / "wide.png", ""),
        "1,600 megapixels": (folder / "vast.png", ""),
        "2,000,000 frames": (gif("long.gif", (1, 1), 2_000_000), ""),
        "900 frames of 16 megapixels": (gif("heavy.gif", (4000, 4000), 900), ""),
        "10,000,000 characters": (gif("short.gif", (64, 64), 8), "a" * 10**7),
        "8 large frames x 200 windows": (gif("eight.gif", (7000, 7000), 8), "\U0001fae0" * 2500),
    }


def refusals(bundle, inputs):
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    classifier = Classifier(bundle, "cpu")
    for name, pair in inputs.items():
        start = time.perf_counter()
        try:
            outcome = f"NOT REFUSED: {classifier.predict(*pair)}"
        except InputError as error:
            outcome = str(error)[:70]
        yield name, f"{time.perf_counter() - start:.3f} s", outcome


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--rows", default=20_000, show_default=True, help="The longer manifest's rows. 0 skips both.")
def main(bundle, data, rows):
    with tempfile.TemporaryDirectory() as scratch:
        table = [("memes", "time", "peak MB in each fifth of the run")]
        for count in (rows // 10, rows) if rows else ():
            write_mix(manifest := Path(scratch) / f"{count}.jsonl", data, count)
            seconds, samples = watch(bundle, manifest)
            table.append(
                (str(count), f"{seconds:.0f} s", " ".join(f"{max(s):.0f}" for s in np.array_split(samples, 5)))
            )
        click.echo(tables.aligned(table))
        click.echo(tables.aligned([("input", "refused in", ""), *refusals(bundle, oversized(Path(scratch)))]))


if __name__ == "__main__":
    main()
