"""Timing a bundle on this machine, through the calls that its users make."""

import io
import multiprocessing
import os
import platform
import sys
import textwrap
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import msgspec
import numpy as np
import PIL
import psutil
from PIL import Image, ImageDraw

from hcedge.arrays import Floats
from hcedge.backends.devices import Request
from hcedge.backends.survey import runnable
from hcedge.bundle.index import Bundle
from hcedge.errors import HcedgeError, ManifestError
from hcedge.host.machine import usable_cores
from hcedge.host.progress import log, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.predictor import BATCH_SIZE
from hcedge.inference.towers import Features, encode, encode_frames, encode_windows, score_views
from hcedge.inputs.images import read_file
from hcedge.manifests import Memes, as_manifest
from hcedge.version import __version__

_Pair = tuple[Path | bytes, str | None]

_MEMES, _STAGE_MEMES, _UNCAPTIONED_MEMES = 256, 64, 32
_WARM_UP_SHARE = 1 / 4
_NO_CAPTION = ", no caption"
_PHRASE = "me when the cat waits for tea and nobody at work knows why this cake is still here on a very long monday"


class Timing(msgspec.Struct):
    """One variant on one device. The figures for uploads that OCR must read have names that end in "no caption"."""

    variant: str
    device: str
    hardware: str
    load_seconds: float
    megabytes: float
    mean_difference: float
    same_decision: float
    model: str = ""
    samples: int = 0
    latency_ms: dict[str, float] = {}
    stage_ms: dict[str, float] = {}
    memes_per_second: dict[str, Annotated[float, msgspec.Meta(gt=0)]] = {}
    peak_megabytes: float = 0
    first_seconds: float = 0
    """The time from the start of loading to the first score, which includes whatever is loaded on first use."""

    @property
    def name(self) -> str:
        return f"{self.variant} on {self.device}"

    def costs(self) -> dict[str, float]:
        """Return the figures that two runs are compared by, each of which is better when it is lower."""
        latencies = {f"latency {name}": ms for name, ms in self.latency_ms.items() if "p99" not in name}
        rates = {f"time per meme at {name}": 1 / rate for name, rate in self.memes_per_second.items()}
        return latencies | rates | {"peak memory": self.peak_megabytes}


class Benchmark(msgspec.Struct):
    software: str
    memes: str
    timings: Annotated[list[Timing], msgspec.Meta(min_length=1)]

    @classmethod
    def read(cls, path: Path) -> "Benchmark":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise HcedgeError(f"{path} is not the output of `hcedge bench --json`: {error}") from error

    def regressions(self, earlier: "Benchmark", slack: float = 0.2) -> list[str]:
        """Describe each cost that has grown by more than `slack`, and whatever the earlier run timed and this did not.

        p99 is left out, since it rests on few samples.
        """
        if earlier.memes != self.memes:
            log.warning("The earlier run timed %s, and this one %s", earlier.memes, self.memes)
        current, found = {timing.name: timing.costs() for timing in self.timings}, []
        for timing in earlier.timings:
            if (now := current.get(timing.name)) is None:
                found.append(f"{timing.name} is in the earlier run, and not in this one")
                continue
            for name, before in timing.costs().items():
                if name not in now:
                    found.append(f"{timing.name}: {name} is in the earlier run, and not in this one")
                elif now[name] > before * (1 + slack) > 0:
                    found.append(f"{timing.name}: {name} is {now[name] / before - 1:.0%} worse")
        return found

    def overruns(self, budget_ms: float | None = None, ocr_budget_ms: float | None = None) -> list[str]:
        """Describe each p95 latency that is past the budget. Uploads with no caption may have a budget of their own."""
        found = []
        for timing in self.timings:
            without = "p95" + _NO_CAPTION
            if ocr_budget_ms is not None and without not in timing.latency_ms:
                found.append(f"{timing.name}: uploads with no caption have a budget, and none could be timed")
            for name, budget in (("p95", budget_ms), (without, ocr_budget_ms or budget_ms)):
                if budget is not None and not (taken := timing.latency_ms.get(name, 0)) <= budget:
                    found.append(f"{timing.name}: latency {name} is {taken:.1f} ms, past the budget of {budget:g} ms")
        return found


def benchmark(
    bundle: str | os.PathLike[str], memes: Memes | None = None, *, seconds: float = 3, **options: Any
) -> Benchmark:
    """Time each variant on each device that is present. Each gets a fresh process, so load and memory are its own.

    `options` are those of `Classifier`, of which `device`, `precision` and `target` narrow the choice. Uploads with no
    caption are timed too, if the bundle has OCR graphs or some of `memes` have no caption.
    """
    device, precision, target = (options.pop(name, "auto") for name in ("device", "precision", "target"))
    choices = list(runnable(Request(Path(bundle), Bundle.read(bundle), precision, target), device))
    threads, timings = options.pop("threads", None) or usable_cores(), []
    pairs = list(map(_generated, range(64)) if memes is None else islice(as_manifest(memes).pairs(), _MEMES))
    for where, variant in progress(choices, "Timing", unit="variant"):
        load = partial(Classifier, bundle, where, variant.precision, target=variant.target, **options)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timings.append(process.submit(time_variant, load, pairs, threads, seconds).result())
    software = f"hcedge {__version__}, Python {platform.python_version()}, Pillow {PIL.__version__}"
    return Benchmark(software, f"{len(pairs)} {'generated' if memes is None else 'given'} memes", timings)


def time_variant(load: Callable[[int], Classifier], memes: Sequence[_Pair], threads: int, seconds: float) -> Timing:
    """Time the classifier that `load` opens for a number of threads."""
    first, start = _generated(0), perf_counter()
    with load(threads) as classifier:
        load_seconds = perf_counter() - start
        classifier.predict(*first)
        first_seconds = perf_counter() - start
        (variant,) = (variant for variant in classifier.bundle.variants if variant.name == classifier.variant)
        difference, same = (variant.parity.measures[name].value for name in ("mean_difference", "same_decision"))
        names = variant.name, classifier.device, classifier.backend.hardware
        timing = Timing(*names, load_seconds, variant.megabytes, difference, same, classifier.identity)
        timing.first_seconds = first_seconds
        pairs = _scorable(classifier, [(image, caption or "") for image, caption in memes])
        if not pairs:
            raise ManifestError("no meme could be scored, so there is nothing to time")
        latencies = repeat(lambda pair: classifier.predict(*pair), pairs, seconds)
        timing.samples, timing.latency_ms = len(latencies), _percentiles(latencies)
        timing.stage_ms = _stages(classifier, pairs, seconds)
        timing.memes_per_second = _rates(classifier, pairs, threads, seconds)
        reads = classifier.bundle.ocr is not None or any(caption is None for _, caption in memes)
        if reads and (uploads := _scorable(classifier, [(image, None) for image, _ in pairs[:_UNCAPTIONED_MEMES]])):
            latencies = repeat(lambda pair: classifier.predict(*pair), uploads, seconds)
            timing.latency_ms |= _percentiles(latencies, _NO_CAPTION)
            reading = repeat(lambda pair: classifier.preprocessor.prepare(*pair), uploads, seconds / 2)
            timing.stage_ms["decode and OCR"] = float(reading.mean())
            timing.memes_per_second |= _rates(classifier, uploads, threads, seconds, _NO_CAPTION)
        decoders = sum(child.memory_info().rss for child in psutil.Process().children())
        timing.peak_megabytes, on_cpu = peak_megabytes() + decoders / 1e6, not classifier.backend.max_batch
    if on_cpu and threads > 1:
        with load(1) as single:
            timing.memes_per_second |= _rates(single, pairs, 1, seconds)
    return timing


def repeat(step: Callable[[Any], object], inputs: Sequence[Any], seconds: float) -> Floats:
    """Return each call's milliseconds, after a warm-up. A call's results are on the host, so it waits for a GPU."""
    turns = cycle(inputs)
    for budget in (seconds * _WARM_UP_SHARE, seconds):
        clock = [perf_counter()]
        while clock[-1] - clock[0] < budget:
            step(next(turns))
            clock.append(perf_counter())
    return 1000 * np.diff(clock)


def peak_megabytes() -> float:
    """Return this process's peak memory on Linux, and its resident memory elsewhere."""
    if sys.platform == "linux":  # The peak that `getrusage` gives is inherited from the parent process.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return psutil.Process().memory_info().rss / 1e6


def _percentiles(milliseconds: Floats, suffix: str = "") -> dict[str, float]:
    return {f"p{share}{suffix}": float(np.percentile(milliseconds, share)) for share in (50, 95, 99)}


def _stages(classifier: Classifier, pairs: Sequence[_Pair], seconds: float) -> dict[str, float]:
    preprocessor, backend = classifier.preprocessor, classifier.backend
    prepared = [preprocessor.prepare(*pair) for pair in pairs[:_STAGE_MEMES]]
    features = Features(*encode(backend, prepared[0].pixels, prepared[0].windows))
    stages: dict[str, tuple[Callable[[Any], object], Sequence[Any]]] = {
        "decode": (partial(preprocessor.prepare, caption=""), [image for image, _ in pairs]),
        "tokenize": (preprocessor.windows, [caption for _, caption in pairs]),
        "image": (partial(encode_frames, backend), [meme.pixels for meme in prepared]),
        "text": (partial(encode_windows, backend), [meme.windows for meme in prepared]),
        "head": (partial(score_views, backend), [[features]]),
    }
    return {name: float(repeat(*stage, seconds / len(stages)).mean()) for name, stage in stages.items()}


def _rates(
    classifier: Classifier, pairs: Sequence[_Pair], threads: int, seconds: float, suffix: str = ""
) -> dict[str, float]:
    """Time an endless stream, which keeps every worker busy. A GPU chooses its own batches, so it gets one figure."""

    def rate(size: int) -> float:
        stream, count = classifier.predict_many(cycle(pairs), batch_size=size), size * threads
        return 1000 * count / float(repeat(lambda _: list(islice(stream, count)), pairs, seconds).mean())

    largest = classifier.backend.max_batch
    sizes = [largest or BATCH_SIZE] if largest or suffix else [1, BATCH_SIZE]
    return {f"batch {size}, threads {threads}{suffix}": rate(size) for size in sizes}


def _scorable(classifier: Classifier, pairs: Sequence[_Pair]) -> list[_Pair]:
    """Read the memes into memory. Leave out those that fail, since they do so quickly and would flatter the figures."""
    errors = [result.error for result in classifier.predict_many(pairs)]
    if failed := list(filter(None, errors)):
        kind = "memes with no caption" if pairs[0][1] is None else "memes"
        log.warning("%d of %d %s are not timed. The first: %s", len(failed), len(pairs), kind, failed[0])
    kept = (pair for pair, error in zip(pairs, errors, strict=True) if not error)
    return [(read_file(image, classifier.preprocessor.limits), caption) for image, caption in kept]


def _generated(seed: int) -> _Pair:
    """Make a meme of soft noise, which compresses about as a photograph does, lettered with 5 to 45 tokens."""
    random, file = np.random.default_rng(seed), io.BytesIO()
    image = Image.fromarray(random.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize((640, 480))
    caption = " ".join(random.choice(_PHRASE.split(), random.integers(3, 44)))
    lines = textwrap.fill(caption, width=40)
    ImageDraw.Draw(image).text((28, 28), lines, "white", font_size=28, stroke_width=3, stroke_fill="black")
    image.save(file, "JPEG")
    return file.getvalue(), caption
