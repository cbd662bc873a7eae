"""The whole pipeline on drawn shapes, for someone who has no data yet."""

import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from hcedge.errors import install_command
from hcedge.evaluation.accuracy import Evaluation, evaluate
from hcedge.host.progress import log
from hcedge.host.staging import staged_folder
from hcedge.inference.classifier import Classifier
from hcedge.inference.prediction import Prediction
from hcedge.inference.predictor import Predictor
from hcedge.manifests import Manifest, Meme
from hcedge_export.bundling.exporting import Export, export
from hcedge_export.drawing import write_samples
from hcedge_export.model.loading import load_model
from hcedge_export.ocr import ocr_available
from hcedge_export.training.dataset import report_leaks
from hcedge_export.training.train import train

NOT_A_DETECTOR = (
    "This demo model is no hate detector: it flags a caption that names the wrong colour for a drawn shape."
)

_MARKER = "DEMO.txt"
_SPLITS = {"train": 720, "val": 120, "test": 120}
_TIMED_MEMES, _SHOWN_MEMES = 20, 6


@dataclass(frozen=True)
class Demo:
    export: Export
    evaluation: Evaluation
    milliseconds: dict[str, float]
    """The median time from file to score, by variant."""
    predictions: list[tuple[Meme, Prediction]]
    """Some new memes with their results. If OCR is installed they have no caption, and the result has what it read."""
    prediction_milliseconds: float
    """The median time from file to score for those memes."""


def run_demo(folder: str | os.PathLike[str], backbone: str, *, overwrite: bool = False) -> Demo:
    """Draw samples, then train, export, time and evaluate a model on them, all in `folder`."""
    with staged_folder(Path(folder), marker=_MARKER, overwrite=overwrite) as stage:
        (stage / _MARKER).write_text(NOT_A_DETECTOR + "\n", encoding="utf-8")
        log.info("Drawing %d samples", sum(_SPLITS.values()))
        training, val, test = (write_samples(stage / "data", *split, lettered=True) for split in _SPLITS.items())
        # The splits share their few captions on purpose, and that leaks nothing: each is as often right as wrong.
        with _muted(lambda record: record.funcName == report_leaks.__name__):
            # The features go to the user's cache and not to the stage, so a demo that is stopped keeps them.
            train(training, stage / "model", val=val, backbone=backbone, notes=[NOT_A_DETECTOR])
        model = load_model(stage / "model")
        exported = export(model, stage / "bundle", data=training, check=test, targets=["cpu"])
        memes = list(Manifest(test))[:_TIMED_MEMES]
        log.info("Timing each variant")
        with _muted(lambda record: record.levelno < logging.WARNING):  # The table of results names what ran.
            milliseconds = {"pytorch-reference": _median_milliseconds(model.reference(), memes)}
            for variant in (attempt.variant for attempt in exported.attempts if attempt.variant):
                with Classifier(exported.bundle, "cpu", variant.precision) as classifier:
                    milliseconds[variant.name] = _median_milliseconds(classifier, memes)
            classifier = Classifier(exported.bundle)
        with classifier:
            memes = memes[:_SHOWN_MEMES]
            if ocr_available():
                memes = [replace(meme, caption=None) for meme in memes]
            else:
                log.warning("The demo gives each caption. To see OCR read them, %s", install_command("ocr"))
            predictions = [(meme, classifier.predict(meme.image, meme.caption)) for meme in memes]
            evaluation = evaluate(classifier, test)
            return Demo(exported, evaluation, milliseconds, predictions, _median_milliseconds(classifier, memes))


@contextmanager
def _muted(is_noise: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return not is_noise(record)

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def _median_milliseconds(predictor: Predictor, memes: Sequence[Meme]) -> float:
    def seconds(meme: Meme) -> float:
        start = time.perf_counter()
        predictor.predict(meme.image, meme.caption)
        return time.perf_counter() - start

    return 1000 * statistics.median(map(seconds, memes))
