"""Measuring how well a model does on labelled memes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from hcedge.arrays import Flags, Floats, Interval
from hcedge.bundle.baseline import Baseline
from hcedge.bundle.settings import main_outputs
from hcedge.errors import HcedgeError, ManifestError
from hcedge.evaluation import groups
from hcedge.evaluation.drift import Drift, DriftMonitor
from hcedge.evaluation.figures import Difference, Figures, LabelledScores, differences, figures
from hcedge.evaluation.floors import check_floors, missed_floors
from hcedge.evaluation.intervals import wilson
from hcedge.evaluation.metrics import summary
from hcedge.evaluation.survival import Survival, measure_survival
from hcedge.evaluation.thresholds import OperatingPoint, ThresholdFigures, threshold_table
from hcedge.evaluation.traffic import ASSUMED_PREVALENCE, Traffic, measure_traffic
from hcedge.host.progress import log, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.decisions import threshold_note
from hcedge.inference.prediction import Prediction
from hcedge.inference.predictor import Inference, Predictor
from hcedge.inference.score_table import Failure, ScoreTable, score_memes
from hcedge.inference.towers import Features, score_views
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


class Benign(msgspec.Struct):
    """What happened to the ordinary uploads, which count as not hateful."""

    uploads: int
    flagged: list[str | int]
    refused: list[Failure]
    interval: Interval
    """Wilson's 95% interval of the share that is flagged."""


class Evaluation(Figures, kw_only=True):
    """The pooled figures, and their breakdowns."""

    variant: str
    model: str
    """The identity of the model that decided."""
    threshold: float
    missed_target: str | None = None
    """Why the threshold's target is not known to be met, if there is one."""
    missed_floors: list[str] = msgspec.field(default_factory=list)
    prevalence: float | None
    """The share of hateful uploads that was given or that the model remembers. Without one, `traffic` assumes 1%."""
    traffic: Traffic | None
    own_share: Traffic | None
    """The figures of `traffic` at these memes' own share of hateful ones. Both are None if a class is absent."""
    benign: Benign | None = None
    seen_in_training: int = 0
    """How many of the scored memes have an image that the model was trained on."""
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
class Results:
    """One predictor's results on every meme. A meme that failed has NaN scores."""

    run: ScoreTable
    scored: LabelledScores
    predictions: list[Prediction]
    unread: Flags
    reachable: Floats
    """The scores, with those of the picture alone for memes that are refused only because their text is unread."""
    drift: Drift


@dataclass(frozen=True)
class EvaluationDetails(Results):
    """An evaluation with the rows behind it. Any ordinary uploads come last."""

    evaluation: Evaluation
    memes: list[Meme]


def evaluate(predictor: Predictor, *memes: Memes, **options: Any) -> Evaluation:
    """Score labelled manifests, and report on each of them and on all together.

    Args:
        threshold: A number, or a target to meet on these memes: "f1", "precision=X", "recall=X", "fpr=X" or
            "flag_rate=X". By default, the predictor's own.
        prevalence: The share of hateful uploads in your traffic. By default, the one that the model remembers.
        benign: Ordinary uploads with no labels, which count as not hateful.
        floors: The least that each named metric may be. Those that are missed are listed in `missed_floors`.
        slices: Columns to break the figures down by.
        against: An older model with the same outputs, for paired differences.
        edits: Also measure how many decisions survive shrinking, cropping, padding, screenshots and other edits.
    """
    return evaluate_in_detail(predictor, *memes, **options).evaluation


def evaluate_in_detail(
    predictor: Predictor,
    *memes: Memes,
    threshold: float | str | None = None,
    prevalence: float | None = None,
    benign: Memes | None = None,
    floors: Mapping[str, float] | None = None,
    slices: Iterable[str] = (),
    against: Predictor | None = None,
    edits: bool = False,
) -> EvaluationDetails:
    """Do what `evaluate` does, and keep the rows."""
    benign = None if benign is None else as_manifest(benign)
    prevalence = predictor.outputs[0].prevalence if prevalence is None else prevalence
    point = OperatingPoint.parse(predictor.outputs[0].threshold if threshold is None else threshold, prevalence)
    check_floors(floors or {}, prevalence)
    listed, truth, sources = _read(memes, benign, predictor, against)
    labelled = len(listed) - len(benign or ())
    sliced = {column: groups.slice_rows(listed, column) for column in slices}
    point.check(truth)
    classifier = predictor if isinstance(predictor, Classifier) else None
    baseline, miss, read = classifier.bundle.baseline if classifier else None, None, listed
    trained_on = classifier.bundle.model.trained_on if classifier else predictor.trained_on
    if point.kind != "fixed":  # The memes are scored again at the chosen threshold, but their captions are read once.
        first = _score(predictor, listed, truth, None)
        (threshold, miss), read = point.meet(truth, first.reachable), first.run.with_captions(listed)
    if threshold is not None:
        predictor = predictor.with_threshold(float(threshold))
    results = _score(predictor, read, truth, baseline)
    run, everything, read = results.run, results.scored, results.run.with_captions(read)

    def breakdown(parts: Mapping[str, Sequence[int]]) -> dict[str, Figures]:
        kept = {name: np.array(rows)[run.scored[list(rows)]] for name, rows in parts.items()}
        return {
            name: figures(everything.where(rows)) for name, rows in progress(kept.items(), "Intervals") if len(rows)
        }

    evaluation = summarise(predictor.variant, predictor.identity, everything, prevalence, results)
    evaluation.failures = _failures(run, range(labelled))
    evaluation.missed_target, evaluation.drift = miss, results.drift
    evaluation.missed_floors = missed_floors(floors or {}, evaluation, evaluation.traffic)
    if classifier:
        (variant,) = (variant for variant in classifier.bundle.variants if variant.name == classifier.variant)
        evaluation.threshold_note = threshold_note(predictor.outputs, variant)
    scored, decided = everything.where(run.scored), list(compress(results.predictions, run.scored))
    evaluation.matches = sum(prediction.match is not None for prediction in decided)
    evaluation.benign = _benign(results, labelled) if benign else None
    evaluation.manifests = breakdown(sources) if len(sources) > 1 else {}
    evaluation.slices = {column: breakdown(parts) for column, parts in sliced.items()}
    _add_groups(evaluation, predictor, list(compress(read, run.scored)), scored, set(trained_on.split()))
    if edits:
        positive = np.asarray(scored.truth.any(axis=1))
        evaluation.survival = measure_survival(predictor, list(compress(listed, run.scored)), decided, positive)
    if against is not None:
        evaluation.against = _compare(everything, against, read, labelled)
    return EvaluationDetails(**vars(results), evaluation=evaluation, memes=listed)


def summarise(
    variant: str, model: str, everything: LabelledScores, prevalence: float | None, results: Results | None = None
) -> Evaluation:
    """Compute the figures that need only labels and scores. `results` tells which memes have unread text."""
    truth, unscored = everything.truth, np.isnan(everything.scores[:, 0])
    reachable, unread = (results.reachable, results.unread) if results else (everything.scores, unscored)
    scored, threshold, share = everything.where(~unscored), everything.outputs[0].threshold, truth.any(axis=1).mean()
    uploads, shown = (truth.max(axis=1), everything.flagged.max(axis=1), unscored), prevalence or ASSUMED_PREVALENCE
    majority = np.broadcast_to(scored.truth.mean(axis=0) > 0.5, scored.truth.shape)
    return Evaluation(
        **msgspec.structs.asdict(figures(scored)),
        variant=variant,
        model=model,
        threshold=threshold,
        prevalence=prevalence,
        traffic=measure_traffic(*uploads, shown),
        own_share=measure_traffic(*uploads, float(share)),
        thresholds=threshold_table(truth, reachable, unread, shown, also=[threshold]),
        majority_baseline=summary(scored.truth, majority.astype(float), majority),
        failures=[],
    )


def _read(
    memes: Sequence[Memes], benign: Manifest | None, predictor: Predictor, against: Predictor | None
) -> tuple[list[Meme], Flags, dict[str, list[int]]]:
    """Return the memes, their labels, and the rows of each manifest."""
    names = [[output.name for output in main_outputs(model.outputs)] for model in (predictor, against or predictor)]
    if names[0] != names[1]:
        raise HcedgeError(f"the two models have different labels, so they cannot be compared: {names[0]}, {names[1]}")
    manifests = [as_manifest(source).with_images() for source in memes]
    labels = [main_truth(manifest, predictor.outputs) for manifest in manifests]
    if benign:
        manifests.append(benign.with_images())
        labels.append(np.zeros((len(manifests[-1]), len(names[0])), bool))
    truth = np.concatenate(labels)
    if truth.all() or not truth.any():
        log.warning("These memes are all of one class, so they have no AUROC, and F1 says little")
    sources = groups.rows_by_key(str(manifest.path) for manifest in manifests for _ in range(len(manifest)))
    return [meme for manifest in manifests for meme in manifest], truth, sources


def _score(predictor: Predictor, memes: Sequence[Meme], truth: Flags, baseline: Baseline | None) -> Results:
    """Take the decisions from the predictions, because a known meme can override the threshold."""
    monitor, outputs = DriftMonitor(baseline, window=None), main_outputs(predictor.outputs)
    predictions: list[Prediction] = []
    unread: dict[int, Features] = {}

    def observe(inference: Inference) -> None:
        monitor.observe(inference)
        if inference.meme and inference.meme.unread and inference.features:
            unread[len(predictions)] = inference.features
        predictions.append(inference.prediction)

    run = score_memes(predictor, memes, len(memes), observe=observe)
    if not run.scored.any():
        raise ManifestError(f"{predictor.variant} could score no meme. The first: {run.errors[0]}")
    flagged = np.array([[not p.error and p.labels[output.name] for output in outputs] for p in predictions], bool)
    scored = LabelledScores(outputs, truth, run.scores[:, : len(outputs)], flagged)
    reachable, refused = scored.scores.copy(), [row for row in unread if row in run.errors]
    for row, views in zip(refused, score_views(predictor.backend, [unread[row] for row in refused]), strict=True):
        reachable[row] = views.max(axis=0)[: len(outputs)]
    return Results(run, scored, predictions, np.isin(np.arange(len(memes)), list(unread)), reachable, monitor.read())


def _failures(run: ScoreTable, rows: range) -> list[Failure]:
    return [failure for row, failure in zip(run.errors, run.failures, strict=True) if row in rows]


def _benign(results: Results, first: int) -> Benign:
    run = results.run
    flagged = list(compress(run.ids[first:], results.scored.flagged[first:].max(axis=1)))
    refused = _failures(run, range(first, len(run.ids)))
    return Benign(len(run.ids) - first, flagged, refused, wilson(len(flagged), len(run.ids) - first))


def _add_groups(
    evaluation: Evaluation, predictor: Predictor, memes: Sequence[Meme], scored: LabelledScores, trained_on: set[str]
) -> None:
    pictures = [images.content_hash(meme.image, predictor.preprocessor.limits) for meme in memes]
    texts = [captions.clean(meme.caption or "", repair=True) for meme in memes]
    length = max(map(len, trained_on), default=0)
    evaluation.seen_in_training = sum(picture[:length] in trained_on for picture in pictures)
    repeats = groups.sharing(zip(pictures, texts, strict=True))
    evaluation.duplicates = [[memes[row].id for row in rows] for rows in repeats]
    found = {"same_caption": groups.confounders(scored, texts), "same_image": groups.confounders(scored, pictures)}
    evaluation.confounders = {name: pairs for name, pairs in found.items() if pairs}


def _compare(new: LabelledScores, older: Predictor, memes: Sequence[Meme], labelled: int) -> Comparison:
    results = _score(older, memes, new.truth, None)
    run, old = results.run, results.scored
    both = run.scored & ~np.isnan(new.scores[:, 0])
    if not both.any():
        raise ManifestError(f"the older model scored none of these memes. The first: {run.failures[0].error}")
    changed = int(np.any(new.flagged != old.flagged, axis=1)[both].sum())
    changes = differences(new.where(both), old.where(both))
    return Comparison(older.variant, older.identity, int(both.sum()), changed, changes, _failures(run, range(labelled)))
