"""Checking a variant against the reference, or against the reference's saved scores."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hcedge.arrays import Array, Flags, Floats
from hcedge.bundle.index import is_model
from hcedge.bundle.parity import Parity, Tolerances
from hcedge.bundle.settings import Output
from hcedge.errors import InputError, ManifestError, UnreadTextError
from hcedge.evaluation.gate import TOLERANCES, judge
from hcedge.host.progress import log
from hcedge.inference.classifier import Classifier
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import Failure, ScoreTable, score_memes
from hcedge.inputs.ocr import word_agreement
from hcedge.manifests import Manifest, Meme, Memes, as_manifest
from hcedge.manifests.records import Record, read_records
from hcedge.manifests.targets import main_truth

_WORST_ROWS = 10


@dataclass(frozen=True)
class RowDifference:
    id: str | int
    reference: float
    variant: float


@dataclass(frozen=True)
class ParityReport:
    variant: str
    model: str
    """The identity of the model that was checked."""
    passed: bool
    parity: Parity
    worst_rows: list[RowDifference]
    failures: list[Failure]
    ocr: Parity | None = None
    """The findings on the memes that have no caption, where the variant read the text with its own OCR graphs."""


@dataclass(frozen=True)
class ParityDetails:
    """A report with the scores [memes, outputs] behind it."""

    report: ParityReport
    reference: Floats
    variant: Floats
    thresholds: Floats
    worst_memes: list[Meme]


def compare(
    classifier: Classifier, memes: Memes, reference: Any, open_model: Callable[[Any], Predictor] = lambda opened: opened
) -> ParityDetails:
    """Run the gate, at the tolerances that the bundle records.

    `reference` is either a file of scores from `hcedge predict MODEL MEMES -o FILE`, which needs no torch, or a model,
    which `open_model` turns into a predictor.
    """
    manifest = as_manifest(memes).with_images()
    rows, truth = list(manifest), truth_if_any(manifest, classifier.outputs)
    if isinstance(reference, str | os.PathLike) and not is_model(Path(reference)):
        expected = saved_scores(Path(reference), rows, classifier.outputs)
    else:
        expected = score_memes(open_model(reference), rows, len(rows), keep_features=True)
    details = check_against(classifier, rows, truth, expected, classifier.precision, classifier.tolerances)
    if classifier.bundle.ocr is None:
        return details
    (variant,) = (variant for variant in classifier.bundle.variants if variant.name == classifier.variant)
    tolerances = variant.ocr_parity.tolerances if variant.ocr_parity else TOLERANCES[f"{variant.precision}_ocr"]
    reading = check_reading(classifier, rows, truth, expected, tolerances)
    passed = details.report.passed and not (reading and reading.status == "failed")
    return replace(details, report=replace(details.report, ocr=reading, passed=passed))


def check_against(
    predictor: Predictor,
    memes: Sequence[Meme],
    truth: Flags | None,
    expected: ScoreTable,
    precision: str,
    tolerances: Tolerances,
) -> ParityDetails:
    """Run `predictor` from file bytes to scores, and judge it.

    It fails if it cannot score a row that the reference can. A missing caption is replaced by the one that the
    reference read, so that both sides get the same input.
    """
    memes = expected.with_captions(memes)
    actual = score_memes(predictor, memes, len(memes), keep_features=bool(expected.features))
    both = expected.scored & actual.scored
    if not both.any():
        raise ManifestError(f"no meme could be scored on both sides. The first: {(actual.errors | expected.errors)[0]}")
    parity = _judge(predictor, expected, actual.scores[both], truth, both, precision=precision, tolerances=tolerances)
    cosines = {tower: _cosine(rows[both], actual.features[tower][both]) for tower, rows in expected.features.items()}
    status = "failed" if (expected.scored & ~actual.scored).any() else parity.status
    parity = msgspec.structs.replace(parity, feature_cosines=cosines, status=status)
    difference = np.where(both[:, None], np.abs(expected.scores - actual.scores), -1)
    worst = np.argsort(-difference.max(axis=1))[: min(_WORST_ROWS, int(both.sum()))]
    report = ParityReport(
        variant=predictor.variant,
        model=predictor.identity,
        passed=parity.status == "passed",
        parity=parity,
        worst_rows=[
            RowDifference(actual.ids[row], float(expected.scores[row, output]), float(actual.scores[row, output]))
            for row, output in zip(worst, difference[worst].argmax(axis=1), strict=True)
        ],
        failures=replace(actual, errors=dict(sorted((expected.errors | actual.errors).items()))).failures,
    )
    thresholds = np.array([output.threshold for output in predictor.outputs])
    return ParityDetails(report, expected.scores[both], actual.scores[both], thresholds, [memes[row] for row in worst])


def check_reading(
    predictor: Predictor, memes: Sequence[Meme], truth: Flags | None, expected: ScoreTable, tolerances: Tolerances
) -> Parity | None:
    """Let `predictor` read the memes that have no caption, and judge its words and final scores.

    A meme that only `predictor` refuses as unread counts as one whose words were all lost. Any other failure of its
    own fails it. The result is None if the reference read no meme.
    """
    rows = np.array([row for row, meme in enumerate(memes) if meme.caption is None and expected.scored[row]], int)
    if not len(rows):
        return None
    actual = score_memes(predictor, [memes[row] for row in rows], len(rows))
    if not actual.scored.any():
        raise ManifestError(f"{predictor.variant} could read none of the memes. The first failure: {actual.errors[0]}")
    readings = [expected.captions.get(row, "") for row in rows], [actual.captions.get(i, "") for i in range(len(rows))]
    terms = {"precision": "ocr", "tolerances": tolerances, "same_words": word_agreement(*readings)}
    parity = _judge(predictor, expected, actual.scores[actual.scored], truth, rows[actual.scored], **terms)
    broken = any(not isinstance(error, UnreadTextError) for error in actual.errors.values())
    return msgspec.structs.replace(parity, status="failed") if broken else parity


def _judge(
    predictor: Predictor, expected: ScoreTable, scores: Floats, truth: Flags | None, rows: Array, **terms: Any
) -> Parity:
    """Judge the predictor's `scores`, which are those of these rows."""
    labels = None if truth is None else truth[rows]
    return judge(expected.scores[rows], scores, predictor.outputs, labels, hardware=predictor.backend.hardware, **terms)


def truth_if_any(manifest: Manifest, outputs: Sequence[Output]) -> Flags | None:
    """Return the labels if they are usable. Without them the gate still runs, but reports no accuracy figures."""
    if not len(manifest) or all(meme.label is None for meme in manifest):
        return None
    try:
        return main_truth(manifest, outputs)
    except ManifestError as error:
        log.warning("Going on without labels. %s", error)
        return None


def _cosine(first: Floats, second: Floats) -> float:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(np.mean((first * second).sum(axis=1) / lengths))


def saved_scores(path: Path, memes: Sequence[Meme], outputs: Sequence[Output]) -> ScoreTable:
    """Read saved scores, and match them to the memes by id. Rows that share an id are matched in order."""
    saved: dict[str, list[tuple[int, Record]]] = {}
    for line, record in read_records(path, ("id",)):
        saved.setdefault(str(record.get("id")), []).append((line, record))
    run = ScoreTable("saved scores", [meme.id for meme in memes], np.full((len(memes), len(outputs)), np.nan), {})
    for row, meme in enumerate(memes):
        if not saved.get(str(meme.id)):
            raise ManifestError(f"{path} has no score for id {meme.id!r}: save the scores from the same manifest")
        line, record = saved[str(meme.id)].pop(0)
        if record.get("error"):
            run.errors[row] = InputError(record["error"])
            continue
        if record.get("text") is not None:
            run.captions[row] = str(record["text"])
        try:
            named = record.get("scores") or {name.removeprefix("score."): value for name, value in record.items()}
            run.scores[row] = [float(named[o.name]) for o in outputs] if len(outputs) > 1 else float(record["score"])
        except (KeyError, TypeError, ValueError) as error:
            raise ManifestError(
                f"{path}, line {line}: no score. Write this file with `hcedge predict MODEL`"
            ) from error
    return run
