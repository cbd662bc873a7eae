"""Timing a bundle on this machine."""

import io
import itertools
import multiprocessing
import os
import platform
import sys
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
from PIL import Image

from hcedge.arrays import Floats
from hcedge.backends import EngineOptions
from hcedge.backends.devices import Request
from hcedge.backends.survey import runnable
from hcedge.bundle.index import Bundle
from hcedge.errors import HcedgeError, InputError, ManifestError
from hcedge.host.machine import usable_cores
from hcedge.host.progress import log, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.towers import Features, encode, encode_frames, encode_windows, score_views
from hcedge.inputs import images
from hcedge.inputs.limits import Limits
from hcedge.manifests import Memes, as_manifest
from hcedge.version import __version__

_Pair = tuple[bytes, str]

_MEMES = 256
_BATCH_SIZES = (1, 8)
_PHRASE = "me when the cat waits for tea and nobody at work knows why this cake is still here on a very long monday"


class Timing(msgspec.Struct):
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
        """What costs more than it did by over `slack`. p99 is left out: it rests on a few samples."""
        before, now = dict(earlier._costs()), dict(self._costs())
        if not before.keys() & now.keys():
            raise HcedgeError("the two runs have no variant on the same device, so there is nothing to compare")
        if earlier.memes != self.memes:
            log.warning("The earlier run timed %s, and this one %s", earlier.memes, self.memes)
        ratios = {name: cost / before[name] for name, cost in now.items() if name in before}
        return [f"{name} is {ratio - 1:.0%} worse" for name, ratio in ratios.items() if ratio > 1 + slack]

    def _costs(self) -> Iterator[tuple[str, float]]:
        for timing in self.timings:
            costs = {f"latency {name}": timing.latency_ms[name] for name in ("p50", "p95")}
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
    """Time each variant on each device that is present. Each gets a fresh process, so load and memory are its own."""
    choices = list(runnable(Request(Path(bundle), Bundle.read(bundle), precision, target), device))
    pairs = _generated() if memes is None else _read(memes)
    timings = []
    for where, variant in progress(choices, "Timing", unit="variant"):
        load = partial(
            Classifier, bundle, where, variant.precision, target=variant.target, engine_options=engine_options
        )
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timings.append(process.submit(_time_variant, load, pairs, threads or usable_cores(), seconds).result())
    software = f"hcedge {__version__}, Python {platform.python_version()}, Pillow {PIL.__version__}"
    return Benchmark(software, f"{len(pairs)} {'generated' if memes is None else 'given'} memes", timings)


def _time_variant(load: Callable[..., Classifier], pairs: list[_Pair], threads: int, seconds: float) -> Timing:
    start = time.perf_counter()
    with load(threads) as classifier:
        load_seconds = time.perf_counter() - start
        pairs = _scorable(classifier, pairs)
        latencies = _repeat(lambda pair: classifier.predict(*pair), pairs, seconds)
        stages, rates = _stages(classifier, pairs, seconds), _rates(classifier, pairs, threads, seconds)
        hardware, peak = classifier.backend.hardware, peak_megabytes()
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
        {f"p{share}": 1000 * float(np.percentile(latencies, share)) for share in (50, 95, 99)},
        stages,
        rates,
        load_seconds,
        peak,
        variant.megabytes,
        measures["mean_difference"].value,
        measures["same_decision"].value,
    )


def _repeat(step: Callable[[Any], object], inputs: Sequence[Any], seconds: float) -> Floats:
    """The time of each call after a warm-up. Backends return results on the host, so each call waits for the device."""
    times: list[float] = []
    turns = itertools.cycle(inputs)
    for budget in (seconds / 4, seconds):
        times, deadline = [], time.perf_counter() + budget
        while not times or time.perf_counter() < deadline:
            argument, start = next(turns), time.perf_counter()
            step(argument)
            times.append(time.perf_counter() - start)
    return np.array(times)


def _stages(classifier: Classifier, pairs: Sequence[_Pair], seconds: float) -> dict[str, float]:
    preprocessor, backend = classifier.preprocessor, classifier.backend
    views = [preprocessor.prepare(*pair) for pair in pairs[:64]]
    features = Features(*encode(backend, views[0].pixels, views[0].windows))
    stages: dict[str, tuple[Callable[[Any], object], Sequence[Any]]] = {
        "decode": (preprocessor.frames, [image for image, _ in pairs]),
        "tokenize": (preprocessor.windows, [caption for _, caption in pairs]),
        "image": (partial(encode_frames, backend), [meme.pixels for meme in views]),
        "text": (partial(encode_windows, backend), [meme.windows for meme in views]),
        "head": (partial(score_views, backend), [[features]]),
    }
    return {name: 1000 * float(_repeat(*stage, seconds / len(stages)).mean()) for name, stage in stages.items()}


def _rates(classifier: Classifier, pairs: Sequence[_Pair], threads: int, seconds: float) -> dict[str, float]:
    rates = {}
    for size in _BATCH_SIZES:
        count, turns = max(size * classifier.backend.workers * 2, 16), itertools.cycle(pairs)
        streams = [list(itertools.islice(turns, count)) for _ in range(0, len(pairs), count)]
        times = _repeat(partial(_drain, classifier, size), streams, seconds)
        rates[f"batch {size}, threads {threads}"] = count / float(times.mean())
    return rates


def _drain(classifier: Classifier, batch_size: int, pairs: Sequence[_Pair]) -> None:
    list(classifier.predict_many(pairs, batch_size=batch_size))


def _scorable(classifier: Classifier, pairs: Sequence[_Pair]) -> list[_Pair]:
    """A meme that fails does so quickly, and would flatter the figures."""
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


def peak_megabytes() -> float:
    """On Linux the high-water mark, which unlike getrusage's is not inherited. Elsewhere, what is resident now."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return psutil.Process().memory_info().rss / 1e6


def _read(memes: Memes) -> list[_Pair]:
    pairs = []
    for meme in itertools.islice(as_manifest(memes), _MEMES):
        try:
            pairs.append((images.read_file(meme.image, Limits()), meme.caption or ""))
        except InputError as error:
            log.warning("Not timed: %s", error)
    return pairs


def _generated() -> list[_Pair]:
    """Soft noise, which compresses about as a photograph does, and captions of 5 to 45 tokens."""
    random = np.random.default_rng(0)

    def pair() -> _Pair:
        image, data = Image.fromarray(random.integers(256, size=(60, 80, 3), dtype=np.uint8)), io.BytesIO()
        image.resize((640, 480)).save(data, "JPEG")
        return data.getvalue(), " ".join(random.choice(_PHRASE.split(), random.integers(3, 44)))

    return [pair() for _ in range(_MEMES // 4)]
