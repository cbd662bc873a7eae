"""How well a model does on labelled memes."""

from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.errors import ManifestError
from hcedge.manifests import Memes, as_manifest
from hcedge.metrics import Confusion, auroc
from hcedge.runs import Failure, run_memes
from hcedge.scoring import Scorer


@dataclass(frozen=True)
class Baseline:
    """The figures of always giving the commoner label."""

    accuracy: float
    weighted_f1: float
    auroc: float = 0.5


@dataclass(frozen=True)
class Evaluation:
    variant: str
    rows: int
    """The rows that were scored. The metrics cover only these."""
    threshold: float
    accuracy: float
    weighted_f1: float
    auroc: float | None
    confusion: Confusion
    majority_baseline: Baseline
    failures: list[Failure]


def evaluate(scorer: Scorer, *memes: Memes) -> Evaluation:
    """Score labelled manifests, pooled, at the stored threshold."""
    manifests = [as_manifest(source) for source in memes]
    truth = np.concatenate([manifest.truth() for manifest in manifests])
    run = run_memes(scorer, (meme for manifest in manifests for meme in manifest), sum(map(len, manifests)))
    if not run.scored.any():
        raise ManifestError(f"no meme could be scored. The first: {run.errors[0]}")
    return summarise(
        scorer.variant, truth[run.scored], run.scores[run.scored, 0], scorer.outputs[0].threshold, run.failures
    )


def summarise(variant: str, truth: Flags, scores: Floats, threshold: float, failures: list[Failure]) -> Evaluation:
    confusion = Confusion.count(truth, scores >= threshold)
    majority = Confusion.count(truth, np.full_like(truth, truth.mean() > 0.5))
    return Evaluation(
        variant=variant,
        rows=len(truth),
        threshold=threshold,
        accuracy=confusion.accuracy,
        weighted_f1=confusion.weighted_f1,
        auroc=auroc(truth, scores),
        confusion=confusion,
        majority_baseline=Baseline(majority.accuracy, majority.weighted_f1),
        failures=failures,
    )
