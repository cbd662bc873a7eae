"""Known memes and drift, on real memes. BUNDLE is a Harm-C bundle, and DATA the folder of real memes.

    python benchmarks/known.py [--cache DIR] BUNDLE DATA matching
    python benchmarks/known.py [--cache DIR] BUNDLE DATA scale FILE
    python benchmarks/known.py [--cache DIR] BUNDLE DATA drift

The matching limits were chosen on the first 32 of `full-size`, the first 24 of Harm-C's training memes and every third
template of Multi3Hate. The edited copies here are of other memes. PDQ needs `pip install pdqhash`.
"""

import io
import itertools
import random
import shelve
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from hcedge import Classifier, Manifest, UnreadTextError
from hcedge.evaluation.drift import DRIFT_LIMIT, DriftMonitor
from hcedge.evaluation.edits import EDITS
from hcedge.inference.known import Decision, KnownMemes, Space, forget
from hcedge.inference.known.memes import signature_of
from hcedge.inference.known.record import Entry, transaction
from hcedge.inference.predictor import Inference
from hcedge.inputs import images
from hcedge.reports.tables import aligned

COPIES = ("shrunk", "crop_5", "crop_10", "padded_white", "screenshot_light", "watermark", "grey")
PDQ_DISTANCE = 31  # This is the distance that PDQ's authors recommend.
SAMPLE = 32


def resave(picture):
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return Image.open(file).convert("RGB")


def write(picture, text, size, height=0.5):
    written, font = picture.copy(), ImageFont.load_default(picture.width // size)
    place = (picture.width / 2, picture.height * height)
    ImageDraw.Draw(written).text(place, text, "white", font, "mm", stroke_width=1, stroke_fill="black")
    return written


ADDITIONS = {
    "a line": lambda picture: write(picture, "and so do all of you", 16),
    "a line in a new band": lambda picture: write(
        ImageOps.expand(picture, (0, 0, 0, picture.height // 8), "black"), "and so do all of you", 16, 0.95
    ),
    "one small word": lambda picture: write(picture, "not", 24),
}
CHANGES = EDITS | ADDITIONS | {"resaved": resave}


@dataclass
class Bench:
    """The classifier and the data, with a cache of features and OCR readings."""

    classifier: Classifier
    bundle: Path
    data: Path
    cache: shelve.Shelf

    def memes(self, *names):
        return [meme for name in names for meme in Manifest(self.data / f"{name}.jsonl")]

    def samples(self):
        return {
            "full size": self.memes("full-size/memes")[-SAMPLE:],
            "Harm-C, 320 px": self.memes("harm-c/train")[-SAMPLE:],
        }

    def picture(self, meme, change=None):
        picture = next(images.frames(meme.image, self.classifier.preprocessor.limits)).flat.copy()
        return CHANGES[change](picture) if change else picture

    def examine(self, meme, change=None, *, read=False, pixels=False):
        """Return the meme's prepared, features and prediction, or None if OCR refuses its text as unread."""
        key = repr(
            (self.classifier.identity, str(meme.image.relative_to(self.data)), meme.caption, change, read, pixels)
        )
        if key not in self.cache:
            try:
                source = self.picture(meme, change) if change else meme.image
                prepared, *rest = self.classifier.examine(source, None if read else meme.caption)
                self.cache[key] = (prepared if pixels else replace(prepared, pixels=None), *rest)
            except UnreadTextError:
                self.cache[key] = None
        return self.cache[key]

    def either_way(self, meme, change, read, pixels=False):
        """As `examine`. A picture's features do not depend on its caption, so one run serves both ways."""
        examined = self.examine(meme, change, read=True, pixels=pixels)
        if read or examined is None:
            return examined if read else self.examine(meme, change, pixels=pixels)
        return replace(examined[0], caption=meme.caption, ocr_text=None), *examined[1:]

    def open(self, path):
        model, mean = self.classifier.bundle.model, np.array(self.classifier.bundle.baseline.image.mean)
        return KnownMemes(path, Space(model.backbone, model.towers_fingerprint, mean / np.linalg.norm(mean)))

    def bank(self):
        return [self.examine(meme) for meme in self.memes("harm-c/train")[:-SAMPLE]]


def remember(known, examined, name, label=1):
    if examined:
        known.remember([Decision(label, *examined[:2], name)])


def match(known, examined):
    found = examined and known.match([examined[0]], [examined[1]])[0]
    return found and found.id


def found_copies(bench, known, memes, remembered_read, copies_read):
    """Return how many copies of each kind match their original."""
    names = [f"original {meme.id}" for meme in memes]
    for meme, name in zip(memes, names, strict=True):
        remember(known, bench.either_way(meme, None, remembered_read), name)
    counts = [
        sum(match(known, bench.either_way(meme, edit, copies_read)) == f"original {meme.id}" for meme in memes)
        for edit in COPIES
    ]
    forget(names, known.path)
    return counts


def found_by_pdq(bench, memes):
    import pdqhash

    counts = np.zeros(len(COPIES), int)
    for meme in memes:
        original, *copies = (pdqhash.compute(np.asarray(bench.picture(meme, edit)))[0] for edit in (None, *COPIES))
        counts += [(copy != original).sum() <= PDQ_DISTANCE for copy in copies]
    return counts.tolist()


def print_copies(bench, known, *, with_pdq):
    ways = {"read by OCR": (True, True), "given, copies read": (False, True), "given": (False, False)}
    for title, memes in bench.samples().items():
        rows = {f"captions {name}": found_copies(bench, known, memes, *way) for name, way in ways.items()}
        rows |= {"PDQ": found_by_pdq(bench, memes)} if with_pdq else {}
        table = [(name, *map(str, row), f"{np.mean(row) / len(memes):.1%}") for name, row in rows.items()]
        click.echo(aligned([(f"{title}: found of {len(memes)}", *COPIES, "all"), *table]) + "\n")


def print_screenshots(bench, known):
    memes = [meme for sample in bench.samples().values() for meme in sample]
    screenshots, matched = [bench.either_way(meme, "screenshot_light", True) for meme in memes], 0
    for examined in screenshots:
        remember(known, examined, "screenshot")
        matched += sum(match(known, other) == "screenshot" for other in screenshots if other is not examined)
        forget("screenshot", known.path)
    pairs = len(memes) * (len(memes) - 1)
    click.echo(
        f"Screenshots of different memes, with the same interface and comments: {matched} of {pairs} pairs match"
    )


def print_templates(bench, known):
    """Look each meme up before it is remembered, in both orders, so that every pair is tried each way round."""
    memes = sorted(bench.memes("multi3hate/en", "multi3hate/de", "multi3hate/hi"), key=lambda m: m.fields["template"])
    for read in (False, True):
        matched = set()
        for _, group in itertools.groupby(memes, lambda meme: meme.fields["template"]):
            named = [(meme.fields["img"], bench.either_way(meme, None, read)) for meme in group]
            for order in (named, named[::-1]):
                for name, examined in order:
                    if other := match(known, examined):
                        matched.add(tuple(sorted((name, other))))
                    remember(known, examined, name)
                forget([name for name, _ in named], known.path)
        scored = sum(bench.either_way(meme, None, read) is not None for meme in memes)
        click.echo(f"Multi3Hate, captions {'read' if read else 'given'}: of {scored} memes, {len(matched)} pairs match")
        for pair in sorted(matched):
            click.echo(f"  {' and '.join(pair)}")


def print_allowed(bench, known):
    memes = [meme for sample in bench.samples().values() for meme in sample[: SAMPLE // 2]]
    rows = []
    for read in (True, False):
        for meme in memes:
            remember(known, bench.either_way(meme, None, read, pixels=True), f"allowed {meme.id}", label=0)
        rows.append(["captions read by OCR" if read else "the old caption given"])
        for change in (None, "resaved", *ADDITIONS):
            found = [match(known, bench.either_way(meme, change, read, pixels=True)) or "" for meme in memes]
            rows[-1].append(str(sum(name.startswith("allowed") for name in found)))
        with Classifier(bench.bundle, "cpu", "fp32", 1, known=known.path) as other:
            results = other.predict_many((meme.image, None if read else meme.caption) for meme in memes)
            rows[-1].append(
                str(sum(not result.error and bool(result.match) and not result.label for result in results))
            )
        forget([f"allowed {meme.id}" for meme in memes], known.path)
    click.echo(aligned([(f"still allowed, of {len(memes)}", "unchanged", "JPEG 90", *ADDITIONS, "in FP32"), *rows]))


@click.group(help=__doc__)
@click.argument("bundle", type=Path)
@click.argument("data", type=Path)
@click.option("--cache", type=Path, help="A folder in which to keep features and readings between runs.")
@click.pass_context
def main(context, bundle, data, cache):
    folder = cache or Path(context.with_resource(tempfile.TemporaryDirectory()))
    shelf = context.with_resource(shelve.open(str(folder / "examined")))  # noqa: SIM115
    context.obj = Bench(Classifier(bundle, "cpu", threads=1), bundle, data, shelf)


@main.command()
@click.pass_obj
def matching(bench):
    """Measure edited copies, unrelated memes, shared templates and allowed memes, with Harm-C remembered."""
    with tempfile.TemporaryDirectory() as folder:
        known = bench.open(Path(folder) / "known")
        known.remember(Decision(1, *examined[:2], row) for row, examined in enumerate(bench.bank()))
        click.echo(f"{len(known)} memes are remembered, and then each sample's {SAMPLE}.\n")
        print_copies(bench, known, with_pdq=True)
        unrelated = bench.memes("propaganda/train", "propaganda/dev", "propaganda/test")
        matched = [(meme.id, name) for meme in unrelated if (name := match(known, bench.examine(meme)))]
        click.echo(f"Propaganda: {len(matched)} of {len(unrelated)} memes match {matched or ''}")
        print_screenshots(bench, known)
        print_templates(bench, known)
        click.echo()
        print_allowed(bench, known)


@main.command()
@click.argument("file", type=Path)
@click.option("--entries", default=1_000_000, show_default=True)
@click.option("--recall", is_flag=True, help="Also count the edited copies that are found among so many.")
@click.pass_obj
def scale(bench, file, entries, recall):
    """Time opening and lookups. A missing FILE is filled with random pairs of Harm-C's pictures and captions."""
    if not file.exists():
        bench.open(file)
        signatures, rng = [signature_of(*examined[:2]) for examined in bench.bank()], random.Random(0)
        with transaction(file, write=True) as record:
            common = record.space().common
            for number in range(entries):
                signature = replace(rng.choice(signatures), caption=rng.choice(signatures).caption)
                record.add(
                    Entry(f"{number:09}", 1, signature), np.packbits(signature.projections(common) > 0).tobytes()
                )
    start = time.perf_counter()
    known = bench.open(file)
    opening = time.perf_counter() - start
    click.echo(f"{len(known)} entries in {file.stat().st_size / 1e9:.2f} GB open in {opening:.2f} s")
    for title, name in (("Unrelated memes", "propaganda/test"), ("Memes on a remembered picture", "harm-c/train")):
        milliseconds = []
        for examined in [bench.examine(meme) for meme in bench.memes(name)[:200]]:
            start = time.perf_counter()
            match(known, examined)
            milliseconds.append(1000 * (time.perf_counter() - start))
        median, slow = np.percentile(milliseconds, (50, 99))
        click.echo(f"{title}: a lookup takes {median:.2f} ms at the median and {slow:.2f} ms at the 99th percentile")
    if recall:
        print_copies(bench, known, with_pdq=False)


@main.command()
@click.option("--draws", default=100, show_default=True)
@click.pass_obj
def drift(bench, draws):
    """Measure the distance from the bundle's baseline on random draws of 100 memes from each set."""
    rows, rng = [], random.Random(0)
    for name in ("harm-c/test", "propaganda/test", "multi3hate/en", "multi3hate/de", "multi3hate/hi"):
        examined = [bench.examine(meme) for meme in bench.memes(name)]
        readings = []
        for _ in range(draws):
            monitor = DriftMonitor(bench.classifier.bundle.baseline)
            for _, features, prediction in rng.sample(examined, 100):
                monitor.observe(Inference(prediction, features))
            readings.append(monitor.read())
        distances = [reading.distance for reading in readings]
        spread = (f"{distance:.2f}" for distance in np.percentile(distances, (0, 50, 100)))
        flag_rate = statistics.mean(reading.flag_rate for reading in readings)
        rows.append((name, *spread, str(sum(reading.drifted for reading in readings)), f"{flag_rate:.1%}"))
    click.echo(aligned([("set", "least", "median", "most", f"past {DRIFT_LIMIT}, of {draws}", "flag rate"), *rows]))


if __name__ == "__main__":
    main()
