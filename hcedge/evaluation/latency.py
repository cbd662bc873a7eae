"""Timing a bundle on this machine."""

import io
import itertools
import multiprocessing
import os
import platform
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import PIL
import psutil
from PIL import Image, ImageDraw

from hcedge.arrays import Floats
from hcedge.backends import EngineOptions
from hcedge.backends.devices import Request
from hcedge.backends.survey import runnable
from hcedge.bundle.index import Bundle
from hcedge.errors import HcedgeError, InputError, ManifestError
from hcedge.host.machine import usable_cores
from hcedge.host.progress import log, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.predictor import BATCH_SIZE
from hcedge.inference.towers import Features, encode, encode_frames, encode_windows, score_views
from hcedge.inputs import images
from hcedge.inputs.limits import Limits
from hcedge.manifests import Memes, as_manifest
from hcedge.version import __version__

_Pair = tuple[bytes, str | None]

_MEMES = 256
_UNCAPTIONED_MEMES = 32
_STAGE_MEMES = 64
_CPU_BATCH_SIZES = (1, BATCH_SIZE)
_WARM_UP_SHARE = 1 / 4
_PERCENTILES = (50, 95, 99)
_NO_CAPTION = ", no caption"
_GENERATED_MEMES, _GENERATED_SIZE, _GENERATED_WORDS = 64, (640, 480), (3, 44)
_LETTER_PIXELS, _LINE_CHARACTERS = 28, 40
_PHRASE = "me when the cat waits for tea and nobody at work knows why this cake is still here on a very long monday"


class Timing(msgspec.Struct):
    """One variant on one device. The figures for uploads that OCR must read have names that end in "no caption"."""

    variant: str
    device: str
    hardware: str
    samples: int
    latency_ms: dict[str, float]
    stage_ms: dict[str, float]
    memes_per_second: dict[str, float]
    load_seconds: float
    peak_megabytes: float
    megabytes: float
    mean_difference: float
    same_decision: float
    model: str = ""
    """The identity of the classifier that was timed."""


class Benchmark(msgspec.Struct):
    software: str
    memes: str
    timings: list[Timing]

    @classmethod
    def read(cls, path: Path) -> "Benchmark":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise HcedgeError(f"{path} is not the output of `hcedge bench --json`: {error}") from error

    def regressions(self, earlier: "Benchmark", slack: float) -> list[str]:
        """Describe each cost that has grown by more than `slack`. p99 is left out, since it rests on few samples."""
        before, now = dict(earlier._costs()), dict(self._costs())
        if not before.keys() & now.keys():
            raise HcedgeError("the two runs have no variant on the same device, so there is nothing to compare")
        if earlier.memes != self.memes:
            log.warning("The earlier run timed %s, and this one %s", earlier.memes, self.memes)
        ratios = {name: cost / before[name] for name, cost in now.items() if name in before}
        return [f"{name} is {ratio - 1:.0%} worse" for name, ratio in ratios.items() if ratio > 1 + slack]

    def _costs(self) -> Iterator[tuple[str, float]]:
        for timing in self.timings:
            costs = {f"latency {name}": cost for name, cost in timing.latency_ms.items() if not name.startswith("p99")}
            costs |= {f"time per meme at {setting}": 1 / rate for setting, rate in timing.memes_per_second.items()}
            for name, cost in (costs | {"peak memory": timing.peak_megabytes}).items():
                yield f"{timing.variant} on {timing.device}: {name}", cost


def benchmark(
    bundle: str | os.PathLike[str],
    memes: Memes | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    target: str = "auto",
    threads: int | None = None,
    engine_options: EngineOptions | None = None,
    seconds: float = 3,
) -> Benchmark:
    """Time each variant on each device that is present. Each gets a fresh process, so load and memory are its own.

    Uploads with no caption are timed too, if the bundle has OCR graphs or some of `memes` have no caption.
    """
    index = Bundle.read(bundle)
    choices = list(runnable(Request(Path(bundle), index, precision, target), device))
    pairs = _generated() if memes is None else _read(memes)
    with_ocr = index.ocr is not None or any(caption is None for _, caption in pairs)
    timings = []
    for where, variant in progress(choices, "Timing", unit="variant"):
        load = partial(
            Classifier, bundle, where, variant.precision, target=variant.target, engine_options=engine_options
        )
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timing = process.submit(_time_variant, load, pairs, threads or usable_cores(), seconds, with_ocr)
            timings.append(timing.result())
    software = f"hcedge {__version__}, Python {platform.python_version()}, Pillow {PIL.__version__}"
    return Benchmark(software, f"{len(pairs)} {'generated' if memes is None else 'given'} memes", timings)


def _time_variant(
    load: Callable[..., Classifier], memes: list[_Pair], threads: int, seconds: float, with_ocr: bool
) -> Timing:
    start = time.perf_counter()
    with load(threads) as classifier:
        load_seconds = time.perf_counter() - start
        pairs = _scorable(classifier, [(image, caption or "") for image, caption in memes])
        latencies = _repeat(lambda pair: classifier.predict(*pair), pairs, seconds)
        percentiles = _percentiles(latencies)
        stages, rates = _stages(classifier, pairs, seconds), _rates(classifier, pairs, threads, seconds)
        if with_ocr and (uploads := _readable(classifier, pairs)):
            times = _repeat(lambda pair: classifier.predict(*pair), uploads, seconds)
            percentiles |= {name + _NO_CAPTION: value for name, value in _percentiles(times).items()}
            reading = _repeat(classifier.preprocessor.read_caption, [image for image, _ in uploads], seconds / 2)
            stages["decode and OCR"] = 1000 * float(reading.mean())
            bulk = _rates(classifier, uploads, threads, seconds, [BATCH_SIZE])
            rates |= {name + _NO_CAPTION: rate for name, rate in bulk.items()}
        decoders = sum(child.memory_info().rss for child in psutil.Process().children()) / 1e6
        hardware, peak = classifier.backend.hardware, peak_megabytes() + decoders
    if classifier.device == "cpu" and threads > 1:
        with load(1) as single:
            rates |= _rates(single, pairs, 1, seconds)
    (variant,) = (variant for variant in classifier.bundle.variants if variant.name == classifier.variant)
    measures = variant.parity.measures
    return Timing(
        variant.name,
        classifier.device,
        hardware,
        len(latencies),
        percentiles,
        stages,
        rates,
        load_seconds,
        peak,
        variant.megabytes,
        measures["mean_difference"].value,
        measures["same_decision"].value,
        classifier.identity,
    )


def _repeat(step: Callable[[Any], object], inputs: Sequence[Any], seconds: float) -> Floats:
    """Return the time of each call after a warm-up. A call ends with its results on the host, so it waits for a GPU."""
    times: list[float] = []
    turns = itertools.cycle(inputs)
    for budget in (seconds * _WARM_UP_SHARE, seconds):
        times, deadline = [], time.perf_counter() + budget
        while not times or time.perf_counter() < deadline:
            argument, start = next(turns), time.perf_counter()
            step(argument)
            times.append(time.perf_counter() - start)
    return np.array(times)


def _stages(classifier: Classifier, pairs: Sequence[_Pair], seconds: float) -> dict[str, float]:
    preprocessor, backend = classifier.preprocessor, classifier.backend
    prepared = [preprocessor.prepare(*pair) for pair in pairs[:_STAGE_MEMES]]
    features = Features(*encode(backend, prepared[0].pixels, prepared[0].windows))
    stages: dict[str, tuple[Callable[[Any], object], Sequence[Any]]] = {
        "decode": (preprocessor.frames, [image for image, _ in pairs]),
        "tokenize": (preprocessor.windows, [caption for _, caption in pairs]),
        "image": (partial(encode_frames, backend), [meme.pixels for meme in prepared]),
        "text": (partial(encode_windows, backend), [meme.windows for meme in prepared]),
        "head": (partial(score_views, backend), [[features]]),
    }
    return {name: 1000 * float(_repeat(*stage, seconds / len(stages)).mean()) for name, stage in stages.items()}


def _percentiles(seconds: Floats) -> dict[str, float]:
    return {f"p{share}": 1000 * float(np.percentile(seconds, share)) for share in _PERCENTILES}


def _rates(
    classifier: Classifier,
    pairs: Sequence[_Pair],
    threads: int,
    seconds: float,
    batch_sizes: Sequence[int] = _CPU_BATCH_SIZES,
) -> dict[str, float]:
    """Time streams that are long enough to fill every worker. A GPU chooses its own batches, so it gets one figure."""
    rates, backend = {}, classifier.backend
    for size in [BATCH_SIZE] if backend.max_batch else batch_sizes:
        count = 2 * (classifier.capacity if backend.max_batch else max(size * backend.workers, BATCH_SIZE))
        turns = itertools.cycle(pairs)
        streams = [list(itertools.islice(turns, count)) for _ in range(0, len(pairs), count)]
        times = _repeat(partial(_drain, classifier, size), streams, seconds)
        rates[f"batch {backend.max_batch or size}, threads {threads}"] = count / float(times.mean())
    return rates


def _drain(classifier: Classifier, batch_size: int, pairs: Sequence[_Pair]) -> None:
    list(classifier.predict_many(pairs, batch_size=batch_size))


def _scorable(classifier: Classifier, pairs: Sequence[_Pair]) -> list[_Pair]:
    """Leave out the memes that fail, because they do so quickly and would flatter the figures."""
    kept, cause = [], None
    for pair in pairs:
        try:
            classifier.preprocessor.prepare(*pair)
            kept.append(pair)
        except InputError as error:
            cause = error
    if not kept:
        raise ManifestError(f"no meme could be scored. The last: {cause}")
    return kept


def _readable(classifier: Classifier, pairs: Sequence[_Pair]) -> list[_Pair]:
    """Return some of the memes without their captions, or none if OCR cannot read any, as when it is not installed."""
    try:
        return _scorable(classifier, [(image, None) for image, _ in pairs[:_UNCAPTIONED_MEMES]])
    except ManifestError as error:
        log.warning("Uploads with no caption are not timed, because %s", error)
        return []


def peak_megabytes() -> float:
    """Return this process's peak memory on Linux, and its resident memory elsewhere.

    The figure comes from /proc, because the peak that `getrusage` gives is inherited from the parent process.
    """
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return psutil.Process().memory_info().rss / 1e6


def _read(memes: Memes) -> list[_Pair]:
    pairs = []
    for meme in itertools.islice(as_manifest(memes), _MEMES):
        try:
            pairs.append((images.read_file(meme.image, Limits()), meme.caption))
        except InputError as error:
            log.warning("Not timed: %s", error)
    return pairs


def _generated() -> list[_Pair]:
    """Make memes of soft noise, which compresses about as a photograph does, lettered with 5 to 45 tokens."""
    random = np.random.default_rng(0)

    def pair() -> _Pair:
        noise, data = random.integers(256, size=(60, 80, 3), dtype=np.uint8), io.BytesIO()
        image = Image.fromarray(noise).resize(_GENERATED_SIZE)
        caption = " ".join(random.choice(_PHRASE.split(), random.integers(*_GENERATED_WORDS)))
        lines, corner = textwrap.fill(caption, _LINE_CHARACTERS), (_LETTER_PIXELS, _LETTER_PIXELS)
        ImageDraw.Draw(image).text(
            corner, lines, "white", font_size=_LETTER_PIXELS, stroke_width=3, stroke_fill="black"
        )
        image.save(data, "JPEG")
        return data.getvalue(), caption

    return [pair() for _ in range(_GENERATED_MEMES)]
