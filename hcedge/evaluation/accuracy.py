"""Measuring how well a model does on labelled memes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from hcedge.arrays import Flags
from hcedge.bundle.settings import main_outputs
from hcedge.errors import HcedgeError, ManifestError
from hcedge.evaluation import groups
from hcedge.evaluation.drift import Drift, DriftMonitor
from hcedge.evaluation.figures import Difference, Figures, LabelledScores, differences, figures
from hcedge.evaluation.survival import Survival, measure_survival
from hcedge.evaluation.thresholds import ThresholdFigures, threshold_table
from hcedge.host.progress import log, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.prediction import Prediction
from hcedge.inference.predictor import Inference, Predictor
from hcedge.inference.score_table import Failure, ScoreTable, score_memes
from hcedge.inputs import captions, images
from hcedge.manifests import Manifest, Meme, Memes, as_manifest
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

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield each meme's id, with its score and label unless it failed."""
        for meme, result in zip(self.memes, self.predictions, strict=True):
            yield {"id": meme.id} | ({} if result.error else {"score": result.score, "label": result.label})


def evaluate(
    predictor: Predictor,
    *memes: Memes,
    slices: Iterable[str] = (),
    against: Predictor | None = None,
    edits: bool = False,
) -> Evaluation:
    """Score labelled manifests at the predictor's threshold, and report on each of them and on all together.

    Args:
        slices: Columns to break the figures down by.
        against: An older model with the same outputs, for paired differences.
        edits: Also measure how many decisions survive shrinking, cropping, padding, screenshots and other edits.
    """
    return evaluate_in_detail(predictor, *memes, slices=slices, against=against, edits=edits).evaluation


def evaluate_in_detail(
    predictor: Predictor,
    *memes: Memes,
    slices: Iterable[str] = (),
    against: Predictor | None = None,
    edits: bool = False,
) -> EvaluationDetails:
    """Do what `evaluate` does, and keep the rows."""
    manifests = [as_manifest(source) for source in memes]
    listed, truth = _read(manifests, predictor, against)
    sliced = {column: groups.slice_rows(listed, column) for column in slices}
    results = _score(predictor, listed, truth)
    run, everything = results.table, results.scored
    if not run.scored.any():
        raise ManifestError(f"no meme could be scored. The first: {run.errors[0]}")

    def breakdown(parts: Mapping[str, Sequence[int]]) -> dict[str, Figures]:
        kept = {name: np.array(rows)[run.scored[list(rows)]] for name, rows in parts.items()}
        return {
            name: figures(everything.where(rows)) for name, rows in progress(kept.items(), "Intervals") if len(rows)
        }

    scored_rows = np.flatnonzero(run.scored).tolist()
    decided = [results.predictions[row] for row in scored_rows]
    evaluation = summarise(predictor.variant, predictor.identity, everything.where(run.scored), run.failures)
    evaluation.threshold_note = predictor.threshold_note if isinstance(predictor, Classifier) else None
    evaluation.matches = sum(prediction.match is not None for prediction in decided)
    evaluation.drift = results.drift
    evaluation.manifests = breakdown(_manifest_rows(manifests)) if len(manifests) > 1 else {}
    evaluation.slices = {column: breakdown(parts) for column, parts in sliced.items()}
    _add_groups(evaluation, predictor, run.with_captions(listed), run.scored, everything)
    if edits:
        originals, positive = [listed[row] for row in scored_rows], np.asarray(truth[run.scored].any(axis=1))
        evaluation.survival = measure_survival(predictor, originals, decided, positive)
    if against is not None:
        evaluation.against = _compare(results, against, _score(against, run.with_captions(listed), truth))
    return EvaluationDetails(evaluation, listed, run, everything, results.predictions)


def summarise(variant: str, model: str, scored: LabelledScores, failures: list[Failure]) -> Evaluation:
    """Compute the figures that need only labels and scores."""
    threshold = scored.outputs[0].threshold
    return Evaluation(
        **msgspec.structs.asdict(figures(scored)),
        variant=variant,
        model=model,
        threshold=threshold,
        thresholds=threshold_table(scored.truth, scored.scores, also=[threshold]),
        majority_baseline=scored.majority().summary(),
        failures=failures,
    )


@dataclass(frozen=True)
class _Results:
    """One predictor's results on every meme, including those that failed."""

    table: ScoreTable
    predictions: list[Prediction]
    scored: LabelledScores
    drift: Drift


def _read(manifests: Sequence[Manifest], predictor: Predictor, against: Predictor | None) -> tuple[list[Meme], Flags]:
    names = [[output.name for output in main_outputs(model.outputs)] for model in (predictor, against or predictor)]
    if names[0] != names[1]:
        raise HcedgeError(f"the two models have different labels, so they cannot be compared: {names[0]}, {names[1]}")
    truth = np.concatenate([main_truth(manifest, predictor.outputs) for manifest in manifests])
    if truth.all() or not truth.any():
        log.warning("These memes are all of one class, so they have no AUROC, and F1 says little")
    return [meme for manifest in manifests for meme in manifest], truth


def _score(predictor: Predictor, memes: Sequence[Meme], truth: Flags) -> _Results:
    """Take the decisions from the predictions, because a known meme can override the threshold."""
    monitor = DriftMonitor(predictor.bundle.baseline if isinstance(predictor, Classifier) else None, window=None)
    predictions: list[Prediction] = []

    def observe(inference: Inference) -> None:
        monitor.observe(inference)
        predictions.append(inference.prediction)

    table = score_memes(predictor, memes, len(memes), observe=observe)
    outputs = main_outputs(predictor.outputs)
    decisions = np.array([[not p.error and p.labels[output.name] for output in outputs] for p in predictions], bool)
    scored = LabelledScores(outputs, truth, table.scores[:, : len(outputs)], decisions)
    return _Results(table, predictions, scored, monitor.read())


def _manifest_rows(manifests: Sequence[Manifest]) -> dict[str, range]:
    ends = np.cumsum([len(manifest) for manifest in manifests])
    return {str(manifest.path): range(end - len(manifest), end) for manifest, end in zip(manifests, ends, strict=True)}


def _add_groups(
    evaluation: Evaluation, predictor: Predictor, memes: Sequence[Meme], kept: Flags, everything: LabelledScores
) -> None:
    memes, scored = [memes[row] for row in np.flatnonzero(kept).tolist()], everything.where(kept)
    pictures = [images.content_hash(meme.image, predictor.preprocessor.limits) for meme in memes]
    texts = [captions.clean(meme.caption or "", repair=True) for meme in memes]
    evaluation.duplicates = groups.duplicates(memes, list(zip(pictures, texts, strict=True)))
    found = {"same_caption": groups.confounders(scored, texts), "same_image": groups.confounders(scored, pictures)}
    evaluation.confounders = {name: pairs for name, pairs in found.items() if pairs}


def _compare(new: _Results, old_predictor: Predictor, old: _Results) -> Comparison:
    both = new.table.scored & old.table.scored
    if not both.any():
        raise ManifestError(f"the older model scored none of these memes. The first: {old.table.failures[0].error}")
    ours, theirs = new.scored.where(both), old.scored.where(both)
    return Comparison(
        variant=old_predictor.variant,
        model=old_predictor.identity,
        rows=int(both.sum()),
        changed_decisions=int(np.any(ours.flagged != theirs.flagged, axis=1).sum()),
        metrics=differences(ours, theirs),
        failures=old.table.failures,
    )
