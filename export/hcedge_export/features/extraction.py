"""Computing the frozen towers' features of memes, through the cache."""

import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache as memoised
from pathlib import Path
from typing import TypeVar

import numpy as np
import PIL

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import Backend
from hcedge.backends.ort import CpuBackend
from hcedge.bundle.graphs import GraphFile
from hcedge.errors import InputError, UnreadTextError
from hcedge.host.progress import log, progress
from hcedge.inference.score_table import Failure
from hcedge.inference.towers import Features, encode_frames, encode_windows
from hcedge.inputs import images, ocr
from hcedge.inputs.pictures import PICTURES_VERSION
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Meme
from hcedge_export.errors import ModelError
from hcedge_export.features.cache import FeatureCache
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.architecture import named_architecture
from hcedge_export.model.backbone import Backbone
from hcedge_export.model.reference import TorchBackend, best_device, graph_signatures
from hcedge_export.towers.description import describe_towers

_Inputs = TypeVar("_Inputs", Pixels, list[Tokens])

_BATCH = 16
_KEY_CHARACTERS = 24
_QUICK_BACKBONE = "ViT-B-32"
_WORTHWHILE_COST_SHARE = 0.9
_LARGEST_COUNT_SHOWN = 100  # A duration moves to the next unit at this count.


@dataclass(frozen=True)
class Content:
    """The hashes of a meme's image file and of its caption's tokens. An empty caption has the empty hash."""

    image: str
    caption: str

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.image} {self.caption}".encode()).hexdigest()[:_KEY_CHARACTERS]


@dataclass(frozen=True)
class ReadMeme:
    """A meme whose file has been hashed, and whose caption is known."""

    meme: Meme
    content: Content
    caption: str
    windows: list[Tokens]


@dataclass(frozen=True)
class Example:
    content: Content
    features: Features


def extract_features(
    memes: Sequence[Meme], backbone: Backbone, preprocessor: Preprocessor, cache: FeatureCache
) -> list[Example | Failure]:
    """Return each meme's features, or the reason why it has none."""
    return compute_features(read_memes(memes, preprocessor, cache), backbone, preprocessor, cache)


def read_memes(memes: Sequence[Meme], preprocessor: Preprocessor, cache: FeatureCache) -> list[ReadMeme | Failure]:
    """Hash each image, and tokenize each caption. OCR reads those that are missing and not in the cache.

    A meme whose text OCR cannot read gets the empty caption, as it does at run time.
    """
    unread: list[Meme] = []
    no_words = preprocessor.windows("")
    reader_version = memoised(lambda: ocr.reader_version(preprocessor.ocr_scripts))

    def read_caption(meme: Meme) -> str:
        try:
            return preprocessor.read_caption(meme.image)
        except UnreadTextError:
            unread.append(meme)
            return ""

    def read(meme: Meme) -> ReadMeme | Failure:
        try:
            image_hash, caption = images.content_hash(meme.image, preprocessor.limits), meme.caption
            if caption is None:
                key = _digest((image_hash, _decoding(preprocessor), PICTURES_VERSION, reader_version()))
                caption = cache.caption(key, lambda: read_caption(meme))
            windows = preprocessor.windows(caption)
        except InputError as error:
            return Failure(meme.id, str(error))
        return ReadMeme(meme, Content(image_hash, "" if windows == no_words else _digest(windows)), caption, windows)

    results = list(map(read, progress(memes, "Reading")))
    if unread:
        log.info("OCR cannot read the text of %d memes, so they have the empty caption", len(unread))
    return results


def compute_features(
    memes: Sequence[ReadMeme | Failure], backbone: Backbone, preprocessor: Preprocessor, cache: FeatureCache
) -> list[Example | Failure]:
    """Take each meme's features from the cache, and run the towers for those that are missing."""
    extractor = _Extractor(backbone, preprocessor, cache)
    readable = [meme for meme in memes if isinstance(meme, ReadMeme)]
    pending = [meme for meme in readable if not extractor.load(meme)]
    if cache.damaged:
        log.warning("%d entries of the feature cache are damaged, so they are computed again", len(cache.damaged))
    log.info("Features: %d memes are in the cache, %d to compute", len(readable) - len(pending), len(pending))
    if pending:
        with _open_towers(backbone) as towers:
            extractor.compute(pending, towers)
    return [extractor.result(meme) if isinstance(meme, ReadMeme) else meme for meme in memes]


@dataclass
class _Extractor:
    backbone: Backbone
    preprocessor: Preprocessor
    cache: FeatureCache
    _features: dict[str, Floats] = field(default_factory=dict)
    _errors: dict[str, InputError] = field(default_factory=dict)

    def load(self, meme: ReadMeme) -> bool:
        """Read what the cache has of this meme, and return whether that is everything."""
        keys = self._keys(meme)
        self._features |= {key: found for key in keys if (found := self.cache.get(key)) is not None}
        return all(key in self._features for key in keys)

    def compute(self, pending: Sequence[ReadMeme], towers: Backend) -> None:
        frames: dict[str, Pixels] = {}
        windows: dict[str, list[Tokens]] = {}
        started = time.perf_counter()
        for done, meme in enumerate(progress(pending, "Features"), start=1):
            image_key, text_key = self._keys(meme)
            try:
                if image_key not in frames and image_key not in self._features:
                    frames[image_key] = self.preprocessor.prepare(meme.meme.image, meme.caption).pixels
            except InputError as error:
                self._errors[image_key] = InputError(*error.args)  # The traceback would keep the image in memory.
            if text_key not in self._features:
                windows[text_key] = meme.windows
            if done % _BATCH == 0 or done == len(pending):
                self._store(frames, lambda parts: encode_frames(towers, np.concatenate(parts)))
                self._store(windows, lambda parts: encode_windows(towers, [w for part in parts for w in part]))
            if done == _BATCH and isinstance(towers, CpuBackend):
                _log_forecast((time.perf_counter() - started) / done * len(pending), self.backbone)

    def result(self, meme: ReadMeme) -> Example | Failure:
        image_key, text_key = self._keys(meme)
        if image_key not in self._features:
            return Failure(meme.meme.id, str(self._errors[image_key]))
        return Example(meme.content, Features(self._features[image_key], self._features[text_key]))

    def _keys(self, meme: ReadMeme) -> tuple[str, str]:
        """Return the cache keys of the image and of the caption. The caption's tokens cover all of its cleaning."""
        settings = self.preprocessor.settings
        views = PICTURES_VERSION if settings.find_views else None
        image = (meme.content.image, _decoding(self.preprocessor), views, settings.first_size)
        return _digest((self.backbone.fingerprint, image)), _digest((self.backbone.fingerprint, meme.windows))

    def _store(self, inputs: dict[str, _Inputs], encode: Callable[[list[_Inputs]], Floats]) -> None:
        if not inputs:
            return
        features = encode(list(inputs.values()))
        if not np.isfinite(features).all():
            raise ModelError(f"{self.backbone.spec} gives features that are not finite numbers: check its weights")
        ends = np.cumsum([len(part) for part in inputs.values()])
        entries = dict(zip(inputs, np.split(features, ends[:-1]), strict=True))
        self.cache.put(entries)
        self._features |= entries
        inputs.clear()


def _decoding(preprocessor: Preprocessor) -> tuple[object, ...]:
    """Return everything besides the file that decides which frames an image decodes to."""
    return images.DECODING_VERSION, PIL.__version__, preprocessor.limits.frames


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


@contextmanager
def _open_towers(backbone: Backbone) -> Iterator[Backend]:
    """Use PyTorch on a GPU. On a CPU, the FP32 graphs give the same features in about half of PyTorch's time."""
    device = best_device()
    if device.type == "cuda":
        yield TorchBackend(backbone, None, device)
        return
    with tempfile.TemporaryDirectory(prefix="hcedge-") as folder:
        paths: dict[str, Path] = {
            tower.name: save_graph(tower_graph(tower, CpuDialect), Path(folder, f"{tower.name}.onnx"))
            for tower in describe_towers(backbone)
        }
        graphs = {
            name: GraphFile(paths[name], signature)
            for name, signature in graph_signatures(backbone, packed=True).items()
        }
        with closing(CpuBackend(graphs)) as backend:
            yield backend


def _log_forecast(seconds: float, backbone: Backbone) -> None:
    message = f"On this CPU the features will take about {_duration(seconds)}"
    share = named_architecture(_QUICK_BACKBONE).cost / backbone.spec.architecture.cost
    if share < _WORTHWHILE_COST_SHARE:
        message += f", and with --backbone {_QUICK_BACKBONE} about {_duration(seconds * share)}"
    log.info("%s. If you stop, the next run goes on from there.", message)


def _duration(seconds: float) -> str:
    if seconds < _LARGEST_COUNT_SHOWN:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds / 60 < _LARGEST_COUNT_SHOWN else f"{seconds / 3600:.1f} h"
