"""From memes to frozen features, through the cache."""

import hashlib
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import PIL

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import Backend
from hcedge.backends.ort import CpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.errors import InputError
from hcedge.host.progress import log, progress
from hcedge.inference.score_table import Failure
from hcedge.inference.towers import Features, encode_frames, encode_windows
from hcedge.inputs import images, ocr
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Meme
from hcedge_export.features.cache import FeatureCache
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.backbone import Backbone, named_architecture
from hcedge_export.model.reference import TorchBackend, best_device, graph_signatures
from hcedge_export.towers.description import describe_towers

_Inputs = TypeVar("_Inputs", Pixels, list[Tokens])

_BATCH = 16
_QUICK_BACKBONE = "ViT-B-32"


@dataclass(frozen=True)
class Content:
    """Hashes of a meme's image file and of its caption's tokens. An empty caption has none, and ties no memes."""

    image: str
    caption: str

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.image} {self.caption}".encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Example:
    content: Content
    features: Features


@dataclass(frozen=True)
class _Keyed:
    """A meme whose file has been read, with its keys in the cache."""

    meme: Meme
    image_hash: str
    windows: list[Tokens]
    image_key: str
    text_key: str

    @property
    def content(self) -> Content:
        empty = len(self.windows[0]) == 2
        return Content(self.image_hash, "" if empty else hashlib.sha256(repr(self.windows).encode()).hexdigest())


def extract_features(
    memes: Sequence[Meme], backbone: Backbone, preprocessor: Preprocessor, cache: FeatureCache
) -> list[Example | Failure]:
    with ExitStack() as cleanup:
        return _Extractor(backbone, preprocessor, cache, cleanup).extract(memes)


@dataclass
class _Extractor:
    backbone: Backbone
    preprocessor: Preprocessor
    cache: FeatureCache
    cleanup: ExitStack

    def extract(self, memes: Sequence[Meme]) -> list[Example | Failure]:
        rows = [self._key(meme) for meme in progress(memes, "Reading")]
        pending = [row for row in rows if isinstance(row, _Keyed) and self._cached(row) is None]
        log.info("Features: %d memes are in the cache, %d to compute", len(rows) - len(pending), len(pending))
        errors = self._compute(pending) if pending else {}

        def result(row: _Keyed) -> Example | Failure:
            features = self._cached(row)
            return Example(row.content, features) if features else Failure(row.meme.id, errors[row.image_key].error)

        return [result(row) if isinstance(row, _Keyed) else row for row in rows]

    def _key(self, meme: Meme) -> _Keyed | Failure:
        """Keys cover the content, the weights and all of preprocessing. For a caption, its tokens do."""
        limits = self.preprocessor.limits
        decoding = (images.DECODING_VERSION, PIL.__version__, limits.frames)
        try:
            content, caption = images.content_hash(meme.image, limits), meme.caption
            if caption is None:
                key = repr((content, decoding, ocr.reader_version()))
                caption = self.cache.caption(key, lambda: self.preprocessor.read_caption(meme.image))
            windows = self.preprocessor.windows(caption)
        except InputError as error:
            return Failure(meme.id, str(error))
        image_key, text_key = (
            hashlib.sha256(repr((self.backbone.fingerprint, part)).encode()).hexdigest()
            for part in ((content, decoding), windows)
        )
        return _Keyed(meme, content, windows, image_key, text_key)

    def _cached(self, row: _Keyed) -> Features | None:
        image, text = self.cache.get(row.image_key), self.cache.get(row.text_key)
        return None if image is None or text is None else Features(image, text)

    def _compute(self, pending: Sequence[_Keyed]) -> dict[str, Failure]:
        """Fill the cache, and give the errors of images that cannot be decoded."""
        towers, errors = self._towers, {}
        frames: dict[str, Pixels] = {}
        windows: dict[str, list[Tokens]] = {}
        started = time.perf_counter()
        for done, row in enumerate(progress(pending, "Features"), start=1):
            try:
                if row.image_key not in frames and self.cache.get(row.image_key) is None:
                    frames[row.image_key] = self.preprocessor.frames(row.meme.image, len(row.windows))[1]
                if self.cache.get(row.text_key) is None:
                    windows[row.text_key] = row.windows
            except InputError as error:
                errors[row.image_key] = Failure(row.meme.id, str(error))
            if done % _BATCH == 0 or done == len(pending):
                self._store(frames, lambda parts: encode_frames(towers, np.concatenate(parts)))
                self._store(windows, lambda parts: encode_windows(towers, [w for part in parts for w in part]))
            if done == _BATCH and isinstance(towers, CpuBackend):
                self._forecast((time.perf_counter() - started) / done * len(pending))
        return errors

    def _store(self, inputs: dict[str, _Inputs], encode: Callable[[list[_Inputs]], Floats]) -> None:
        if inputs:
            ends = np.cumsum([len(part) for part in inputs.values()])
            self.cache.put(dict(zip(inputs, np.split(encode(list(inputs.values())), ends[:-1]), strict=True)))
            inputs.clear()

    @cached_property
    def _towers(self) -> Backend:
        """PyTorch on a GPU. On a CPU the FP32 graphs give the same features in about half the time."""
        device = best_device()
        if device.type == "cuda":
            return TorchBackend(self.backbone, None, device)
        folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hcedge-")))
        graphs: dict[str, Path] = {
            tower.name: save_graph(tower_graph(tower, CpuDialect), folder / f"{tower.name}.onnx")
            for tower in describe_towers(self.backbone)
        }
        backend = CpuBackend(
            {name: GraphFile(graphs[name], signature) for name, signature in graph_signatures(self.backbone).items()}
        )
        self.cleanup.callback(backend.close)
        return backend

    def _forecast(self, seconds: float) -> None:
        message = f"On this CPU the features will take about {_duration(seconds)}"
        share = named_architecture(_QUICK_BACKBONE).cost / self.backbone.spec.architecture.cost
        if share < 0.9:
            message += f", and with --backbone {_QUICK_BACKBONE} about {_duration(seconds * share)}"
        log.info("%s. If you stop, the next run goes on from there.", message)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
