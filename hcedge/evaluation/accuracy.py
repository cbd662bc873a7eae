"""Measuring how well a model does on labelled memes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from hcedge.arrays import Flags
from hcedge.bundle.settings import main_outputs
from hcedge.errors import HcedgeError, ManifestError
from hcedge.evaluation import groups
from hcedge.evaluation.drift import Drift, DriftMonitor
from hcedge.evaluation.figures import Difference, Figures, LabelledScores, differences, figures
from hcedge.evaluation.metrics import summary
from hcedge.evaluation.survival import Survival, measure_survival
from hcedge.evaluation.thresholds import ThresholdFigures, threshold_table
from hcedge.host.progress import log, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.prediction import Prediction
from hcedge.inference.predictor import Inference, Predictor
from hcedge.inference.score_table import Failure, ScoreTable, score_memes
from hcedge.inputs import captions, images
from hcedge.manifests import Meme, Memes, as_manifest
from hcedge.manifests.targets import main_truth


class Comparison(msgspec.Struct):
    """Paired differences, new minus old, on the memes that both models scored."""

    variant: str
    model: str
    rows: int
    changed_decisions: int
    metrics: dict[str, Difference]
    failures: list[Failure]


class Evaluation(Figures, kw_only=True):
    """The pooled figures, and their breakdowns."""

    variant: str
    model: str
    """The identity of the model that decided."""
    threshold: float
    threshold_note: str | None = None
    """A warning if the threshold is not the one that the bundle's figures were taken at."""
    thresholds: list[ThresholdFigures]
    """What other thresholds would do, by the model's scores alone."""
    majority_baseline: dict[str, float | None]
    failures: list[Failure]
    matches: int = 0
    """How many decisions came from known memes."""
    drift: Drift | None = None
    duplicates: list[list[str | int]] = msgspec.field(default_factory=list)
    """The ids of memes with the same image file and caption. They count each time, as benchmarks count them."""
    confounders: dict[str, groups.Confounders] = msgspec.field(default_factory=dict)
    manifests: dict[str, Figures] = msgspec.field(default_factory=dict)
    slices: dict[str, dict[str, Figures]] = msgspec.field(default_factory=dict)
    survival: Survival | None = None
    against: Comparison | None = None


@dataclass(frozen=True)
class EvaluationDetails:
    """An evaluation with the rows behind it."""

    evaluation: Evaluation
    memes: list[Meme]
    run: ScoreTable
    scored: LabelledScores
    """Every meme, with NaN scores for those that failed."""
    predictions: list[Prediction]


def evaluate(predictor: Predictor, *memes: Memes, **options: Any) -> Evaluation:
    """Score labelled manifests at the predictor's threshold. The options are those of `evaluate_in_detail`."""
    return evaluate_in_detail(predictor, *memes, **options).evaluation


def evaluate_in_detail(
    predictor: Predictor,
    *memes: Memes,
    slices: Iterable[str] = (),
    against: Predictor | None = None,
    edits: bool = False,
) -> EvaluationDetails:
    """Report on each manifest and on all together, and keep the rows.

    Args:
        slices: Columns to break the figures down by.
        against: An older model with the same outputs, for paired differences.
        edits: Also measure how many decisions survive shrinking, cropping, padding, screenshots and other edits.
    """
    names = [[output.name for output in main_outputs(model.outputs)] for model in (predictor, against or predictor)]
    if names[0] != names[1]:
        raise HcedgeError(f"the two models have different labels, so they cannot be compared: {names[0]}, {names[1]}")
    manifests = [as_manifest(source) for source in memes]
    listed = [meme for manifest in manifests for meme in manifest]
    truth = np.concatenate([main_truth(manifest, predictor.outputs) for manifest in manifests])
    if truth.all() or not truth.any():
        log.warning("These memes are all of one class, so they have no AUROC, and F1 says little")
    sliced = {column: groups.slice_rows(listed, column) for column in slices}
    monitor = DriftMonitor(predictor.bundle.baseline if isinstance(predictor, Classifier) else None, window=None)
    run, everything, predictions = _score(predictor, listed, truth, monitor)
    if not run.scored.any():
        raise ManifestError(f"no meme could be scored. The first: {run.errors[0]}")

    def breakdown(parts: Mapping[str, Sequence[int]]) -> dict[str, Figures]:
        kept = {name: np.array(rows)[run.scored[list(rows)]] for name, rows in parts.items()}
        return {
            name: figures(everything.where(rows)) for name, rows in progress(kept.items(), "Intervals") if len(rows)
        }

    scored, decided = everything.where(run.scored), list(compress(predictions, run.scored))
    evaluation = summarise(predictor.variant, predictor.identity, scored, run.failures)
    evaluation.threshold_note = predictor.threshold_note if isinstance(predictor, Classifier) else None
    evaluation.matches = sum(prediction.match is not None for prediction in decided)
    evaluation.drift = monitor.read()
    if len(manifests) > 1:
        evaluation.manifests = breakdown(groups.rows_by_key([str(each.path) for each in manifests for _ in each]))
    evaluation.slices = {column: breakdown(parts) for column, parts in sliced.items()}
    _add_groups(evaluation, predictor, list(compress(run.with_captions(listed), run.scored)), scored)
    if edits:
        positive = np.asarray(scored.truth.any(axis=1))
        evaluation.survival = measure_survival(predictor, list(compress(listed, run.scored)), decided, positive)
    if against is not None:
        evaluation.against = _compare(everything, against, run.with_captions(listed))
    return EvaluationDetails(evaluation, listed, run, everything, predictions)


def summarise(variant: str, model: str, scored: LabelledScores, failures: list[Failure]) -> Evaluation:
    """Compute the figures that need only labels and scores."""
    threshold = scored.outputs[0].threshold
    majority = np.broadcast_to(scored.truth.mean(axis=0) > 0.5, scored.truth.shape)
    return Evaluation(
        **msgspec.structs.asdict(figures(scored)),
        variant=variant,
        model=model,
        threshold=threshold,
        thresholds=threshold_table(scored.truth, scored.scores, also=[threshold]),
        majority_baseline=summary(scored.truth, majority.astype(float), majority),
        failures=failures,
    )


def _score(
    predictor: Predictor, memes: Sequence[Meme], truth: Flags, monitor: DriftMonitor
) -> tuple[ScoreTable, LabelledScores, list[Prediction]]:
    """Take the decisions from the predictions, because a known meme can override the threshold."""
    predictions: list[Prediction] = []

    def observe(inference: Inference) -> None:
        monitor.observe(inference)
        predictions.append(inference.prediction)

    run, outputs = score_memes(predictor, memes, len(memes), observe=observe), main_outputs(predictor.outputs)
    flagged = np.array([[not p.error and p.labels[output.name] for output in outputs] for p in predictions], bool)
    return run, LabelledScores(outputs, truth, run.scores[:, : len(outputs)], flagged), predictions


def _add_groups(evaluation: Evaluation, predictor: Predictor, memes: Sequence[Meme], scored: LabelledScores) -> None:
    pictures = [images.content_hash(meme.image, predictor.preprocessor.limits) for meme in memes]
    texts = [captions.clean(meme.caption or "", repair=True) for meme in memes]
    repeats = groups.sharing(zip(pictures, texts, strict=True))
    evaluation.duplicates = [[memes[row].id for row in rows] for rows in repeats]
    found = {"same_caption": groups.confounders(scored, texts), "same_image": groups.confounders(scored, pictures)}
    evaluation.confounders = {name: pairs for name, pairs in found.items() if pairs}


def _compare(new: LabelledScores, older: Predictor, memes: Sequence[Meme]) -> Comparison:
    run, old, _ = _score(older, memes, new.truth, DriftMonitor(None))
    both = run.scored & ~np.isnan(new.scores[:, 0])
    if not both.any():
        raise ManifestError(f"the older model scored none of these memes. The first: {run.failures[0].error}")
    changed = int(np.any(new.flagged != old.flagged, axis=1)[both].sum())
    changes = differences(new.where(both), old.where(both))
    return Comparison(older.variant, older.identity, int(both.sum()), changed, changes, run.failures)
