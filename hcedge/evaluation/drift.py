"""How far the memes being scored are from those that the bundle was exported with.

A model that meets memes of another kind often flags none of them, which looks like a quiet day. The distance here needs
no labels. For each tower it is the gap between the two sets' mean features, as a share of how far a single export meme
lies from their mean. What chance alone would add to the squared gap is subtracted, so memes of the same kind give about
0 however few they are. This is the unbiased estimate of the maximum mean discrepancy with a linear kernel.
"""

import math
import threading
from typing import Any

import msgspec
import numpy as np

from hcedge.arrays import Floats
from hcedge.bundle.baseline import Baseline, Spread
from hcedge.errors import UnreadTextError
from hcedge.inference.prediction import FailedPrediction
from hcedge.inference.predictor import Inference

DRIFT_LIMIT = 0.25
"""A larger distance means memes of another kind."""

MIN_MEMES = 30
"""The distance is not given for fewer memes, because chance would carry it past the limit too often."""


_LEAST_VARIANCE = 1e-4  # Export memes that all have one caption would otherwise divide by zero.


class Drift(msgspec.Struct, frozen=True):
    """A figure is None when there is nothing to compute it from: too few memes, or a bundle without a baseline."""

    memes: int
    """How many memes have been observed, with those that were refused for unread text."""
    distance: float | None
    """The larger of the two towers' distances."""
    image_distance: float | None
    text_distance: float | None
    drifted: bool
    flag_rate: float | None
    baseline_flag_rate: float | None
    unread_share: float | None


class DriftMonitor:
    """Keeps a running measure of drift in constant memory. Any number of threads may share one.

    Args:
        baseline: The bundle's baseline. Without one, only the rates are measured.
        window: Older memes fade, so that the figures describe about this many of the latest. None keeps all.
    """

    def __init__(self, baseline: Baseline | None, window: int | None = 1000) -> None:
        if window is not None and window < MIN_MEMES:
            raise ValueError(f"the window must be at least {MIN_MEMES} memes")
        decay = 1.0 if window is None else 1 - 2 / (window + 1)
        self._baseline = baseline
        self._lock = threading.Lock()
        self._image, self._text, self._flagged, self._unread = (_RunningMean(decay) for _ in range(4))

    def observe(self, inference: Inference) -> None:
        """Count one meme. A meme that failed counts only if that was for unread text."""
        prediction, features = inference.prediction, inference.features
        with self._lock:
            if isinstance(prediction, FailedPrediction):
                if isinstance(prediction.cause, UnreadTextError):
                    self._unread.add(1.0)
                return
            self._unread.add(0.0)
            self._flagged.add(prediction.label)
            if self._baseline is not None and features is not None:
                self._image.add(_unit(features.first_view["image"]))
                self._text.add(_unit(features.first_view["text"]))

    def read(self) -> Drift:
        with self._lock:
            image = text = distance = None
            if self._baseline is not None and self._image.count >= MIN_MEMES:
                image = _distance(self._image, self._baseline.image, self._baseline.memes)
                text = _distance(self._text, self._baseline.text, self._baseline.memes)
                distance = max(image, text)
            return Drift(
                memes=self._unread.count,
                distance=distance,
                image_distance=image,
                text_distance=text,
                drifted=distance is not None and distance > DRIFT_LIMIT,
                flag_rate=float(self._flagged.mean) if self._flagged.count else None,
                baseline_flag_rate=None if self._baseline is None else self._baseline.flag_rate,
                unread_share=float(self._unread.mean) if self._unread.count else None,
            )


class _RunningMean:
    """An exponentially weighted mean of numbers or of vectors."""

    def __init__(self, decay: float) -> None:
        self.count = 0
        self._decay = decay
        self._sum: Any = 0.0
        self._weights = self._squared_weights = 0.0

    def add(self, value: float | Floats) -> None:
        self.count += 1
        self._sum = self._sum * self._decay + value
        self._weights = self._weights * self._decay + 1
        self._squared_weights = self._squared_weights * self._decay**2 + 1

    @property
    def mean(self) -> Any:
        return self._sum / self._weights

    @property
    def effective_count(self) -> float:
        """How many equally weighted values would give a mean as steady as this one (Kish)."""
        return self._weights**2 / self._squared_weights


def _unit(features: Floats) -> Floats:
    vector = features.astype(np.float64)
    return vector / (math.sqrt(vector @ vector) or 1.0)


def _distance(live: _RunningMean, export: Spread, export_memes: int) -> float:
    mean = live.mean
    # Vectors of length 1 have a variance of 1 - |mean|^2, so no sum of squares needs to be kept.
    chance = (1 - mean @ mean) / (live.effective_count - 1) + export.variance / export_memes
    squared_gap = np.square(mean - export.mean).sum() - chance
    return math.sqrt(max(squared_gap, 0) / max(export.variance, _LEAST_VARIANCE))
