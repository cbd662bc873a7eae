"""Turning the scores of a meme's views into one decision, and naming the model that made it."""

import hashlib
from collections.abc import Sequence

import numpy as np

from hcedge.arrays import Floats
from hcedge.bundle.settings import Output, Preprocessing, main_outputs
from hcedge.errors import InferenceError
from hcedge.inference.prediction import FailedPrediction, Prediction
from hcedge.inputs.preprocessing import Views


def decide(outputs: Sequence[Output], views: Views, scores: Floats) -> Prediction:
    """Take each output's highest score over the views, and compare it with that output's threshold."""
    if not np.isfinite(scores).all():
        return FailedPrediction(InferenceError("the model gave no finite score"))
    highest = dict(zip(outputs, scores.max(axis=0).tolist(), strict=True))
    labels = {output.name: int(score >= output.threshold) for output, score in highest.items()}
    main = main_outputs(outputs)
    frame, window = divmod(int(scores[:, : len(main)].max(axis=1).argmax()), len(views.windows))
    return Prediction(
        score=max(highest[output] for output in main),
        label=max(labels[output.name] for output in main),
        scores={output.name: score for output, score in highest.items()},
        labels=labels,
        views=len(scores),
        frame=views.frame_numbers[frame],
        window=window,
        text=views.ocr_text,
    )


def identity(fingerprint: str, variant: str, outputs: Sequence[Output], settings: Preprocessing) -> str:
    """Equal for two scorers that give the same results."""
    return hashlib.sha256(repr((fingerprint, variant, tuple(outputs), settings)).encode()).hexdigest()[:32]
