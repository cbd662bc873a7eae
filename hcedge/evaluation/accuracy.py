"""How well a model does on labelled memes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from hcedge.arrays import Flags
from hcedge.bundle.settings import main_outputs
from hcedge.errors import HcedgeError, ManifestError
from hcedge.evaluation import groups
from hcedge.evaluation.figures import Difference, Figures, LabelledScores, differences, figures
from hcedge.host.progress import log, progress
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import Failure, ScoreTable, score_memes
from hcedge.inputs import captions, images
from hcedge.manifests import Manifest, Meme, Memes, as_manifest
from hcedge.manifests.targets import main_truth


class Comparison(msgspec.Struct):
    """Paired differences, new minus old, on the memes that both models scored."""

    variant: str
    rows: int
    changed_decisions: int
    metrics: dict[str, Difference]
    failures: list[Failure]


class Evaluation(Figures, kw_only=True):
    """The pooled figures, and their breakdowns."""

    variant: str
    threshold: float
    majority_baseline: dict[str, float | None]
    failures: list[Failure]
    duplicates: list[list[str | int]] = msgspec.field(default_factory=list)
    """The ids of memes with the same image file and caption. They count each time, as benchmarks count them."""
    confounders: dict[str, groups.Confounders] = msgspec.field(default_factory=dict)
    manifests: dict[str, Figures] = msgspec.field(default_factory=dict)
    slices: dict[str, dict[str, Figures]] = msgspec.field(default_factory=dict)
    against: Comparison | None = None


@dataclass(frozen=True)
class EvaluationDetails:
    """An evaluation with the rows behind it."""

    evaluation: Evaluation
    memes: list[Meme]
    run: ScoreTable
    scored: LabelledScores
    """Every meme, with NaN scores for those that failed."""

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each meme's id, and unless it failed its score and label."""
        for meme, scored, scores, flags in zip(
            self.memes, self.run.scored, self.scored.scores, self.scored.flagged, strict=True
        ):
            yield {"id": meme.id} | ({"score": float(scores.max()), "label": int(flags.any())} if scored else {})


def evaluate(
    predictor: Predictor, *memes: Memes, slices: Iterable[str] = (), against: Predictor | None = None
) -> Evaluation:
    """Score labelled manifests at the stored threshold, each and pooled.

    Args:
        slices: Columns for whose every value the figures are also given.
        against: An older model with the same outputs, for paired differences.
    """
    return evaluate_in_detail(predictor, *memes, slices=slices, against=against).evaluation


def evaluate_in_detail(
    predictor: Predictor, *memes: Memes, slices: Iterable[str] = (), against: Predictor | None = None
) -> EvaluationDetails:
    """As `evaluate`, keeping the rows."""
    manifests = [as_manifest(source) for source in memes]
    listed, truth = _read(manifests, predictor, against)
    sliced = {column: groups.slice_rows(listed, column) for column in slices}
    run = score_memes(predictor, listed, len(listed))
    if not run.scored.any():
        raise ManifestError(f"no meme could be scored. The first: {run.errors[0]}")
    everything = _scored(predictor, truth, run)

    def breakdown(parts: Mapping[str, Sequence[int]]) -> dict[str, Figures]:
        kept = {name: np.array(rows)[run.scored[list(rows)]] for name, rows in parts.items()}
        return {
            name: figures(everything.where(rows)) for name, rows in progress(kept.items(), "Intervals") if len(rows)
        }

    evaluation = summarise(predictor.variant, everything.where(run.scored), run.failures)
    evaluation.manifests = breakdown(_manifest_rows(manifests)) if len(manifests) > 1 else {}
    evaluation.slices = {column: breakdown(parts) for column, parts in sliced.items()}
    _add_groups(evaluation, predictor, run.with_captions(listed), run.scored, everything)
    if against is not None:
        evaluation.against = _compare(
            everything, run, against, score_memes(against, run.with_captions(listed), len(listed))
        )
    return EvaluationDetails(evaluation, listed, run, everything)


def summarise(variant: str, scored: LabelledScores, failures: list[Failure]) -> Evaluation:
    return Evaluation(
        **msgspec.structs.asdict(figures(scored)),
        variant=variant,
        threshold=scored.outputs[0].threshold,
        majority_baseline=scored.majority().summary(),
        failures=failures,
    )


def _read(manifests: Sequence[Manifest], predictor: Predictor, against: Predictor | None) -> tuple[list[Meme], Flags]:
    names = [[output.name for output in main_outputs(model.outputs)] for model in (predictor, against or predictor)]
    if names[0] != names[1]:
        raise HcedgeError(f"the two models have different labels, so they cannot be compared: {names[0]}, {names[1]}")
    truth = np.concatenate([main_truth(manifest, predictor.outputs) for manifest in manifests])
    if truth.all() or not truth.any():
        log.warning("These memes are all of one class, so they have no AUROC, and F1 says little")
    return [meme for manifest in manifests for meme in manifest], truth


def _scored(predictor: Predictor, truth: Flags, run: ScoreTable) -> LabelledScores:
    return LabelledScores(main_outputs(predictor.outputs), truth, run.scores[:, : truth.shape[1]])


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


def _compare(everything: LabelledScores, run: ScoreTable, old: Predictor, old_run: ScoreTable) -> Comparison:
    both = run.scored & old_run.scored
    if not both.any():
        raise ManifestError(f"the older model scored none of these memes. The first: {old_run.failures[0].error}")
    new, earlier = everything.where(both), _scored(old, everything.truth, old_run).where(both)
    changed = int(np.any(new.flagged != earlier.flagged, axis=1).sum())
    return Comparison(old.variant, int(both.sum()), changed, differences(new, earlier), old_run.failures)
