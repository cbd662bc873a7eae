"""From memes to predictions, on any backend."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import TypeVar

from hcedge.backends import Backend
from hcedge.bundle.settings import Output
from hcedge.errors import InputError
from hcedge.host.workers import map_in_threads
from hcedge.inference.decisions import Decider, identity
from hcedge.inference.prediction import FailedPrediction, Prediction, unless_failed
from hcedge.inference.towers import Features, encode_views, score_views
from hcedge.inputs.images import ImageSource, read_file
from hcedge.inputs.preprocessing import Preprocessor, Views

Pair = tuple[ImageSource, str | None]
_Predictor = TypeVar("_Predictor", bound="Predictor")

BATCH_SIZE = 8

_FILE_BYTES_PER_BATCH = 16_000_000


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
        self.decider = Decider(outputs, self.identity)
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
        return unless_failed(self.infer_batch([(image, caption)])[0].prediction)

    def predict_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Prediction]:
        """Score (image, caption) pairs lazily and in order. A bad meme gives a result whose `error` is set."""
        return (inference.prediction for inference in self.infer_many(pairs, batch_size=batch_size))

    def infer_many(self, pairs: Iterable[Pair], *, batch_size: int = BATCH_SIZE) -> Iterator[Inference]:
        """As `predict_many`, with each meme's features. Each of the backend's workers decodes and scores a batch."""
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        for inferences in map_in_threads(self.infer_batch, self._batches(pairs, batch_size), self.backend.workers):
            yield from inferences

    def infer_batch(self, batch: Sequence[Pair | Views | FailedPrediction]) -> list[Inference]:
        """Score one batch on this thread. It may hold memes that are prepared, or the errors of those that failed."""
        with self._counted():
            preprocessor = self.preprocessor.single_threaded() if self._is_busy() else self.preprocessor
            prepared = [_prepare(preprocessor, *meme) if isinstance(meme, tuple) else meme for meme in batch]
            memes = [views for views in prepared if isinstance(views, Views)]
            backend = self.backend.single_threaded() if self._is_busy() else self.backend
            features = encode_views(backend, memes) if memes else []
            scores = score_views(backend, features)
        inferences = map(Inference, self.decider.decide(memes, features, scores), features)
        return [Inference(views) if isinstance(views, FailedPrediction) else next(inferences) for views in prepared]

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

    def _is_busy(self) -> bool:
        """A call spreads over every core, until there are calls enough for most cores to have their own."""
        return 1 < self.backend.workers < 2 * len(self._calls)

    def _batches(self, pairs: Iterable[Pair], size: int) -> Iterator[list[Pair | Views | FailedPrediction]]:
        batch: list[Pair | Views | FailedPrediction] = []
        held = 0
        for image, caption in pairs:
            batch.append(meme := self._detach(image, caption))
            held += len(meme[0]) if isinstance(meme, tuple) else 0
            if len(batch) == size or held > _FILE_BYTES_PER_BATCH:
                yield batch
                batch, held = [], 0
        if batch:
            yield batch

    def _detach(self, image: ImageSource, caption: str | None) -> tuple[bytes, str | None] | Views | FailedPrediction:
        """Take what the image holds now. Its owner may reuse the buffer or the file for the next pair."""
        if not isinstance(image, str | os.PathLike | bytes):
            return _prepare(self.preprocessor, image, caption)
        try:
            return read_file(image, self.preprocessor.limits), caption
        except InputError as error:
            return FailedPrediction(error)


def _prepare(preprocessor: Preprocessor, image: ImageSource, caption: str | None) -> Views | FailedPrediction:
    try:
        return preprocessor.prepare(image, caption)
    except InputError as error:
        return FailedPrediction(error)
