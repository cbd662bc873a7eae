"""From memes to predictions, on any backend."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import TracebackType
from typing import TypeVar

import numpy as np

from hcedge.arrays import Floats
from hcedge.backends import Backend
from hcedge.bundle.settings import Output, Preprocessing, main_outputs
from hcedge.errors import InputError
from hcedge.host.workers import map_in_threads
from hcedge.inference.prediction import Prediction, Verdict
from hcedge.inputs.images import ImageSource, read_file
from hcedge.inputs.preprocessing import Preprocessor, Views

Pair = tuple[ImageSource, str | None]
_Predictor = TypeVar("_Predictor", bound="Predictor")

BATCH_SIZE = 8

_FILE_BYTES_PER_BATCH = 16_000_000
_VIEWS_PER_RUN = 64  # the full cross head takes 4 MB for each


@dataclass(frozen=True)
class Features:
    """One meme's pooled features."""

    image: Floats  # [frames, image width]
    text: Floats  # [windows, text width]


@dataclass(frozen=True)
class Inference:
    """A prediction with the features behind it, which a failed meme lacks."""

    prediction: Prediction
    features: Features | None = None


class Predictor:
    """Preprocessing, a backend and thresholds. A bundle's `Classifier` and the PyTorch reference are both one."""

    def __init__(
        self,
        variant: str,
        preprocessor: Preprocessor,
        backend: Backend,
        outputs: Sequence[Output],
        fingerprint: str = "",
    ) -> None:
        self.variant = variant
        self.preprocessor = preprocessor
        self.outputs = tuple(outputs)
        self.identity = identity(fingerprint, variant, outputs, preprocessor.settings)
        self._backend: Backend | None = backend
        self._calls: set[object] = set()

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise ValueError("this classifier is closed")
        return self._backend

    def predict(self, image: ImageSource, caption: str | None = None) -> Prediction:
        """Score one meme. The image is a path, bytes, a PIL image or a uint8 RGB array. Raises `InputError`.

        Without a caption, OCR reads it from the image.
        """
        (inference,) = self.infer_batch([(image, caption)])
        if inference.prediction.error is not None:
            raise InputError(inference.prediction.error)
        return inference.prediction

    def predict_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Prediction]:
        """Score (image, caption) pairs lazily and in order. A bad meme gives a result whose `error` is set."""
        return (inference.prediction for inference in self.infer_many(pairs, batch_size=batch_size))

    def infer_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Inference]:
        """As `predict_many`, with each meme's features. Each of the backend's workers decodes and scores a batch."""
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        for inferences in map_in_threads(self.infer_batch, self._batches(pairs, batch_size), self.backend.workers):
            yield from inferences

    def infer_batch(self, batch: Sequence[Pair | Views | str]) -> list[Inference]:
        """Score one batch on this thread. It may hold memes that are prepared, or the errors of those that failed."""
        with self._counted():
            preprocessor = replace(self.preprocessor, threads=1) if self._crowded() else self.preprocessor
            prepared = [_prepare(preprocessor, *meme) if isinstance(meme, tuple) else meme for meme in batch]
            memes = [views for views in prepared if isinstance(views, Views)]
            backend = self.backend.single_threaded() if self._crowded() else self.backend
            features = _encode(backend, memes) if memes else []
            results = zip(memes, features, score_views(backend, features), strict=True)
        inferences = (Inference(self._decide(views, scores), encoded) for views, encoded, scores in results)
        return [Inference(Prediction(views)) if isinstance(views, str) else next(inferences) for views in prepared]

    def close(self) -> None:
        """Free the model's memory."""
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def __enter__(self: _Predictor) -> _Predictor:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._calls.add(call := object())
        try:
            yield
        finally:
            self._calls.remove(call)

    def _crowded(self) -> bool:
        """A call spreads over every core, until there are calls enough for most cores to have their own."""
        return 1 < self.backend.workers < 2 * len(self._calls)

    def _batches(self, pairs: Iterable[Pair], size: int) -> Iterator[list[Pair | Views | str]]:
        batch: list[Pair | Views | str] = []
        held = 0
        for image, caption in pairs:
            batch.append(meme := self._detach(image, caption))
            held += len(meme[0]) if isinstance(meme, tuple) else 0
            if len(batch) == size or held > _FILE_BYTES_PER_BATCH:
                yield batch
                batch, held = [], 0
        if batch:
            yield batch

    def _detach(self, image: ImageSource, caption: str | None) -> tuple[bytes, str | None] | Views | str:
        """Take what the image holds now. Its owner may reuse the buffer or the file for the next pair."""
        if not isinstance(image, str | os.PathLike | bytes):
            return _prepare(self.preprocessor, image, caption)
        try:
            return read_file(image, self.preprocessor.limits), caption
        except InputError as error:
            return str(error)

    def _decide(self, views: Views, scores: Floats) -> Prediction:
        if not np.isfinite(scores).all():
            return Prediction("the model gave no finite score")
        highest = dict(zip(self.outputs, scores.max(axis=0).tolist(), strict=True))
        labels = {output.name: int(score >= output.threshold) for output, score in highest.items()}
        main = main_outputs(self.outputs)
        frame, window = divmod(int(scores[:, : len(main)].max(axis=1).argmax()), len(views.windows))
        verdict = Verdict(
            score=max(highest[output] for output in main),
            label=max(labels[output.name] for output in main),
            scores={output.name: score for output, score in highest.items()},
            labels=labels,
            views=len(scores),
            frame=views.frame_numbers[frame],
            window=window,
            text=views.ocr_text,
        )
        return Prediction(verdict)


def identity(fingerprint: str, variant: str, outputs: Sequence[Output], settings: Preprocessing) -> str:
    """Equal for two scorers that give the same results."""
    return hashlib.sha256(repr((fingerprint, variant, tuple(outputs), settings)).encode()).hexdigest()[:32]


def _prepare(preprocessor: Preprocessor, image: ImageSource, caption: str | None) -> Views | str:
    try:
        return preprocessor.prepare(image, caption)
    except InputError as error:
        return str(error)


def _encode(backend: Backend, memes: Sequence[Views]) -> list[Features]:
    image, text = backend.encode(
        np.concatenate([views.pixels for views in memes]), [window for views in memes for window in views.windows]
    )
    frames = _split(image, [len(views.pixels) for views in memes])
    windows = _split(text, [len(views.windows) for views in memes])
    return list(map(Features, frames, windows))


def pair_views(memes: Sequence[Features]) -> tuple[Floats, Floats, list[int]]:
    """The image and text features of every view, frame major, and how many views each meme has."""
    image = np.concatenate([np.repeat(meme.image, len(meme.text), axis=0) for meme in memes])
    text = np.concatenate([np.tile(meme.text, (len(meme.image), 1)) for meme in memes])
    return image, text, [len(meme.image) * len(meme.text) for meme in memes]


def score_views(backend: Backend, memes: Sequence[Features]) -> list[Floats]:
    """Each meme's scores [views, outputs]."""
    if not memes:
        return []
    image, text, counts = pair_views(memes)
    runs = (slice(start, start + _VIEWS_PER_RUN) for start in range(0, len(image), _VIEWS_PER_RUN))
    return _split(np.concatenate([backend.score(image[rows], text[rows]) for rows in runs]), counts)


def _split(rows: Floats, counts: Sequence[int]) -> list[Floats]:
    return np.split(rows, np.cumsum(counts[:-1], dtype=int))
