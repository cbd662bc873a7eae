"""Known memes and drift, on real memes. BUNDLE reads captions with OCR, and DATA is the folder of real memes.

    python benchmarks/known.py [--cache DIR] BUNDLE DATA copies | pairs | clips | allowed | drift
    python benchmarks/known.py [--cache DIR] BUNDLE DATA scale FILE

The matching limits were chosen on the first memes of `full-size`, `harmless` and Multi3Hate, which `copies --tuning`
shows, and on a few dozen others. `copies` takes other memes, up to 44 of them.
"""

import io
import random
import shelve
import sqlite3
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import av
import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from hcedge import Classifier, Manifest
from hcedge.evaluation.drift import DRIFT_LIMIT, DriftMonitor
from hcedge.evaluation.edits import EDITS
from hcedge.inference.known import KnownMemes, decide, forget
from hcedge.inference.known.codes import code
from hcedge.inference.known.evidence import project
from hcedge.inference.known.record import transaction
from hcedge.inference.known.words import Caption
from hcedge.inputs import images
from hcedge.reports.tables import aligned

COPIES = {name: EDITS[name] for name in ("shrunk", "crop_5", "crop_10", "padded_white", "screenshot_light")}
COPIES |= {name: EDITS[name] for name in ("watermark", "grey")}
COPIES |= {
    "quarter": partial(Image.Image.rotate, angle=90, expand=True),
    "half": partial(Image.Image.rotate, angle=180),
}
COPIES |= {"mirrored": ImageOps.mirror}
LAST_SEEN = (16, 8, 8)  # So many of each set's last memes shaped the rule for watermarks.


def resave(picture):
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()


def write(picture, text, size, height=0.5):
    written, font = picture.copy(), ImageFont.load_default(size)
    place = (picture.width / 2, picture.height * height)
    ImageDraw.Draw(written).text(place, text, "white", font, "mm", stroke_width=1, stroke_fill="black")
    return written


@dataclass
class Bench:
    """The classifier and the data, with a cache of features and OCR readings."""

    classifier: Classifier
    data: Path
    cache: shelve.Shelf
    folder: Path

    def memes(self, *names):
        return [
            meme for name in names for meme in Manifest(self.data / (name if name == "harmless" else f"{name}.jsonl"))
        ]

    def full_size(self, count, *, tuning=False):
        """Half are Propaganda memes, a quarter are programming memes, and a quarter are Multi3Hate's."""
        sets = (self.memes("full-size/memes"), self.memes("harmless"), self.memes("multi3hate/en")[::15])
        shares = (count // 2, count // 4, count // 4)
        if not tuning:
            sets = [memes[-seen - 1 :: -1] for memes, seen in zip(sets, LAST_SEEN, strict=True)]
        return [meme for memes, share in zip(sets, shares, strict=True) for meme in memes[:share]]

    def picture(self, path):
        return next(images.frames(path, self.classifier.preprocessor.limits)).flat.copy()

    def infer(self, path, caption=None, edit=None):
        source = COPIES[edit](self.picture(path)) if edit else path
        if (key := repr((self.classifier.identity, str(path.relative_to(self.data)), caption, edit))) not in self.cache:
            inference = self.classifier.submit(source, caption).result()
            self.cache[key] = replace(inference, meme=inference.meme and replace(inference.meme, source=None))
        inference = self.cache[key]
        return replace(inference, meme=inference.meme and replace(inference.meme, source=source))

    def query(self, path, caption=None, edit=None):
        return self.classifier.query(self.infer(path, caption, edit))

    def as_if_read(self, meme):
        """Let a manifest's caption stand for what OCR reads, which takes a tenth of the time."""
        inference = self.infer(meme.image, meme.caption)
        if inference.meme is None:
            return None
        return self.classifier.query(replace(inference, meme=replace(inference.meme, ocr_text=meme.caption)))

    def fresh(self, source, caption=None):
        return self.classifier.query(self.classifier.submit(source, caption).result())

    def open(self, path=None):
        return KnownMemes(path or self.folder / "known", self.classifier.space, self.classifier.preprocessor)


def found(known, query):
    match = known.find(query)
    return match and match.id


@click.group(help=__doc__)
@click.argument("bundle", type=Path)
@click.argument("data", type=Path)
@click.option("--cache", type=Path, help="A folder in which to keep features and readings between runs.")
@click.pass_context
def main(context, bundle, data, cache):
    folder = Path(context.with_resource(tempfile.TemporaryDirectory()))
    shelf = context.with_resource(shelve.open(str((cache or folder) / "inferences")))  # noqa: SIM115
    context.obj = Bench(Classifier(bundle, "cpu", threads=1), data, shelf, folder)


@main.command()
@click.option("--memes", "count", default=24, show_default=True)
@click.option("--tuning", is_flag=True, help="Take the memes that the limits were chosen on.")
@click.pass_obj
def copies(bench, count, tuning):
    """Block full-size memes, and count their edited copies that are found. OCR reads every caption."""
    known, memes, missed = bench.open(), bench.full_size(count, tuning=tuning), Counter()
    known.remember([decide(bench.query(meme.image), 1, meme.id) for meme in memes])
    for meme in memes:
        ids = {str(meme.id), found(known, bench.query(meme.image))}  # A set may hold one meme twice.
        for edit in COPIES:
            if found(known, bench.query(meme.image, None, edit)) not in ids - {None}:
                missed[edit] += 1
                click.echo(f"Missed {meme.image}, {edit}")
    row = (*(str(len(memes) - missed[edit]) for edit in COPIES), f"{1 - missed.total() / len(memes) / len(COPIES):.1%}")
    click.echo(aligned([(f"of {len(memes)}", *COPIES, "all"), ("found", *row)]))


@main.command()
@click.argument("sets", nargs=-1)
@click.pass_obj
def pairs(bench, sets):
    """Block every meme of the SETS, and name each pair that matches either way round, to be looked at.

    OCR reads the memes that have no caption in their manifest.
    """
    known, matched = bench.open(), set()
    memes = bench.memes(*sets or ("m3/train", "m3/dev", "m3/test", "harmless"))
    for order in (memes, memes[::-1]):
        for meme in order:
            query = bench.query(meme.image) if meme.caption is None else bench.as_if_read(meme)
            if query is not None:
                if other := found(known, query):
                    matched.add(tuple(sorted((str(meme.image), other))))
                known.remember([decide(query, 1, str(meme.image))])
        forget([str(meme.image) for meme in memes], known.path)
    click.echo(f"Among {len(memes)} memes, {len(matched)} pairs match.")
    for pair in sorted(matched):
        click.echo(" ".join(pair))


def clip(picture, *, size=(320, 240), quality=23):
    """A fade from black, the picture under a watermark as the camera drifts, and a longer end card."""
    scene = picture.resize((352, 264))
    shown = [write(scene.crop((step, step, 320 + step, 240 + step)), "@daily_clips", 16, 0.93) for step in range(10)]
    fade = [Image.blend(Image.new("RGB", (320, 240)), shown[0], step / 4) for step in (0, 0, 0, 1, 2, 3)]
    card = write(Image.new("RGB", (320, 240), "navy"), "MADE WITH CLIPPOT\nfollow us for more", 26)
    with av.open(file := io.BytesIO(), "w", format="mp4") as video:
        options = {"crf": str(quality), "threads": "1", "preset": "veryfast"}
        stream = video.add_stream("libx264", 10, options, width=size[0], height=size[1])
        for frame in (*fade, *shown, *[card] * 15):
            video.mux(stream.encode(av.VideoFrame.from_image(frame.resize(size))))
        video.mux(stream.encode())
    return file.getvalue()


@main.command()
@click.option("--clips", "count", default=12, show_default=True)
@click.pass_obj
def clips(bench, count):
    """Match clips that share a fade, a watermark and an end card, and differ in the middle of a photograph."""
    memes = {meme.value("template"): meme for meme in bench.memes("multi3hate/en")[::-20]}  # One of each picture.
    pictures = [ImageOps.fit(bench.picture(meme.image), (880, 660)) for meme in memes.values()]
    pictures = [picture.crop((220, 200, 660, 460)) for picture in pictures[:count]]
    known, queries, wrong, again = bench.open(), [bench.fresh(clip(picture)) for picture in pictures], 0, 0
    for picture, query in zip(pictures, queries, strict=True):
        known.remember([decide(query, 1, "clip")])
        wrong += sum(bool(found(known, other)) for other in queries if other is not query)
        again += bool(found(known, bench.fresh(clip(picture, size=(240, 180), quality=30))))
        forget("clip", known.path)
    click.echo(f"{wrong} of {len(queries) * (len(queries) - 1)} pairs of different clips match.")
    click.echo(f"{again} of {len(queries)} clips are found after being encoded again, smaller.")


@main.command()
@click.option("--memes", "count", default=24, show_default=True)
@click.pass_obj
def allowed(bench, count):
    """Allow memes, and count those that stay allowed. No caption is sent, so only the pixels can show a change."""
    known, memes, kept = bench.open(), bench.full_size(count), Counter()
    known.remember([decide(bench.query(meme.image), 0, meme.id) for meme in memes])
    for meme in memes:
        picture = bench.picture(meme.image)
        changes = {"decoded": picture, "JPEG 90": resave(picture), "a word of 8 px": write(picture, "not", 8)}
        kept.update({name: int(bool(found(known, bench.fresh(source, "")))) for name, source in changes.items()})
    click.echo(aligned([(f"of {len(memes)}", *kept), ("still allowed", *map(str, kept.values()))]))


def fill(bench, file, memes, entries):
    """Remember the memes, and then pair their pictures and captions at random. Plain SQL does that in a minute."""
    queries = [bench.as_if_read(meme) for meme in memes]
    bench.open(file).remember([decide(query, 1) for query in queries])
    with transaction(file) as record:
        common, nothing = record.space().common, Caption("", read=True)
    pictures = [project(query.features[:1], nothing, common) for query in queries]
    captions, rng = [query.caption.projections() for query in queries], random.Random(0)
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("CREATE TEMP TABLE pairs (new, picture, words, code)")
        for new in range(len(memes) + 1, entries + 1):
            picture, words = rng.randrange(len(memes)), rng.randrange(len(memes))
            row = (new, picture + 1, words + 1, code(pictures[picture] + captions[words]))
            database.execute("INSERT INTO pairs VALUES (?, ?, ?, ?)", row)
        database.executescript("""
            INSERT INTO history (number, action, id, file_hash, lettering, meme, time, uid)
                SELECT new, action, printf('%09d', new), printf('%064d', new), lettering, new, time, printf('%9d', new)
                FROM pairs CROSS JOIN history ON number = words;
            INSERT INTO evidence SELECT new, features, outline_code, outlines, needs_caption, seal, sketch
                FROM pairs CROSS JOIN evidence ON number = picture;
            INSERT INTO hashes SELECT 0, new, code FROM pairs;
            INSERT INTO hashes SELECT 1, new, outline_code FROM pairs CROSS JOIN evidence ON number = picture;
            PRAGMA journal_mode = WAL;
        """)


@main.command()
@click.argument("file", type=Path)
@click.option("--entries", default=1_000_000, show_default=True)
@click.pass_obj
def scale(bench, file, entries):
    """Time opening and lookups. A missing FILE is filled with random pairs of M3's pictures and captions."""
    remembered, unrelated = bench.memes("m3/train")[:1000], bench.memes("m3/train")[1000:]
    if not file.exists():
        fill(bench, file, remembered, entries)
    start = time.perf_counter()
    known = bench.open(file)
    opening = time.perf_counter() - start
    click.echo(f"{len(known)} entries in {file.stat().st_size / 1e9:.2f} GB open in {opening:.2f} s")
    for title, memes in (("Unrelated memes", unrelated), ("Memes on a remembered picture", remembered)):
        milliseconds = []
        for query in [bench.as_if_read(meme) for meme in memes[:200]]:
            start = time.thread_time()
            known.find(query)
            milliseconds.append(1000 * (time.thread_time() - start))
        median, slow = np.percentile(milliseconds, (50, 99))
        click.echo(f"{title}: a lookup takes {median:.2f} ms at the median and {slow:.2f} ms at the 99th percentile")


@main.command()
@click.option("--draws", default=100, show_default=True)
@click.pass_obj
def drift(bench, draws):
    """Measure the distance from the bundle's baseline on random draws of 100 memes from each set."""
    rows, rng = [], random.Random(0)
    for name in ("harm-c/test", "propaganda/test", "multi3hate/en", "multi3hate/de", "multi3hate/hi"):
        inferences = [bench.infer(meme.image, meme.caption) for meme in bench.memes(name)]
        readings = []
        for _ in range(draws):
            monitor = DriftMonitor(bench.classifier.bundle.baseline)
            for inference in rng.sample(inferences, 100):
                monitor.observe(inference)
            readings.append(monitor.read())
        distances = [reading.distance for reading in readings]
        spread = (f"{distance:.2f}" for distance in np.percentile(distances, (0, 50, 100)))
        flag_rate = statistics.mean(reading.flag_rate for reading in readings)
        rows.append((name, *spread, str(sum(reading.drifted for reading in readings)), f"{flag_rate:.1%}"))
    click.echo(aligned([("set", "least", "median", "most", f"past {DRIFT_LIMIT}, of {draws}", "flag rate"), *rows]))


if __name__ == "__main__":
    main()
