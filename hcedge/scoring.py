"""From memes to predictions, on any backend."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import TypeVar

import numpy as np

from hcedge.arrays import Floats
from hcedge.backends import Backend
from hcedge.errors import InputError
from hcedge.images import ImageSource
from hcedge.prediction import Output, Prediction, Verdict, main_outputs
from hcedge.preprocessing import Preprocessor, Views

Pair = tuple[ImageSource, str | None]
_Scorer = TypeVar("_Scorer", bound="Scorer")

_VIEWS_PER_RUN = 64  # the full cross head takes 4 MB for each


@dataclass(frozen=True)
class Features:
    """One meme's pooled features."""

    image: Floats  # [frames, image width]
    text: Floats  # [windows, text width]


@dataclass(frozen=True)
class Trace:
    """A prediction with the features behind it, which a failed meme lacks."""

    prediction: Prediction
    features: Features | None = None


class Scorer:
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
        self._fingerprint = fingerprint
        self._backend: Backend | None = backend

    @property
    def identity(self) -> str:
        """Equal for two scorers that give the same results."""
        return repr((self._fingerprint, self.variant, self.outputs, self.preprocessor.settings))

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise ValueError("this classifier is closed")
        return self._backend

    def predict(self, image: ImageSource, caption: str | None = None) -> Prediction:
        """Score one meme. The image is a path, bytes, a PIL image or a uint8 RGB array. Raises `InputError`.

        Without a caption, OCR reads it from the image.
        """
        (trace,) = self._run([self.preprocessor.prepare(image, caption)])
        if trace.prediction.error is not None:
            raise InputError(trace.prediction.error)
        return trace.prediction

    def predict_many(self, pairs: Iterable[Pair], *, batch_size: int = 32) -> Iterator[Prediction]:
        """Score (image, caption) pairs lazily and in order. A bad meme gives a result whose `error` is set."""
        return (trace.prediction for trace in self.trace_many(pairs, batch_size=batch_size))

    def trace_many(self, pairs: Iterable[Pair], *, batch_size: int = 32) -> Iterator[Trace]:
        """As `predict_many`, with each meme's features."""
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        batch: list[Views | str] = []
        for image, caption in pairs:
            try:
                batch.append(self.preprocessor.prepare(image, caption))
            except InputError as error:
                batch.append(str(error))
            if len(batch) == batch_size:
                yield from self._run(batch)
                batch = []
        yield from self._run(batch)

    def close(self) -> None:
        """Free the model's memory."""
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def __enter__(self: _Scorer) -> _Scorer:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def _run(self, batch: Sequence[Views | str]) -> Iterator[Trace]:
        """Traces for prepared memes, among which a string is the error of one that could not be prepared."""
        memes = [views for views in batch if isinstance(views, Views)]
        features = self._encode(memes) if memes else []
        results = zip(features, score_views(self.backend, features), strict=True)
        for views in batch:
            if isinstance(views, str):
                yield Trace(Prediction(views))
            else:
                encoded, scores = next(results)
                yield Trace(self._decide(views, scores), encoded)

    def _encode(self, memes: Sequence[Views]) -> list[Features]:
        image, text = self.backend.encode(
            np.concatenate([views.pixels for views in memes]), [window for views in memes for window in views.windows]
        )
        frames = _split(image, [len(views.pixels) for views in memes])
        windows = _split(text, [len(views.windows) for views in memes])
        return list(map(Features, frames, windows))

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
