"""Remembering a whole list of moderators' decisions."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path

from hcedge.errors import InferenceError, InputError, ManifestError
from hcedge.inference.classifier import Classifier
from hcedge.inference.known import Decision
from hcedge.inference.predictor import Inference
from hcedge.inference.score_table import Failure, infer_memes
from hcedge.manifests import Manifest, Meme
from hcedge.manifests.sources import MemeList, list_memes

_DECISIONS_PER_TRANSACTION = 64


@dataclass
class Remembered:
    """How many memes were blocked and allowed, and which could not be read."""

    blocked: int = 0
    allowed: int = 0
    failures: list[Failure] = field(default_factory=list)


def remember(classifier: Classifier, memes: str | os.PathLike[str] | MemeList, label: int | None = None) -> Remembered:
    """Record each meme's label, or `label` for all of them, in the classifier's file of known memes.

    Every label is checked before anything is written. A later row overrides an earlier one for the same meme. Rows
    are written as the work goes on, and running it again after an interruption adds none of them twice.
    """
    known = classifier.require_known()
    listed = list_memes(Path(memes)) if isinstance(memes, str | os.PathLike) else memes
    labels = _labels(listed, label)

    def decide(scored: tuple[Meme, Inference], decided: int) -> Decision | Failure:
        meme, inference = scored
        try:
            return classifier.decision(inference, decided, meme.id)
        except (InputError, InferenceError) as error:
            return Failure(meme.id, str(error))

    rows, outcome = map(decide, infer_memes(classifier, listed, len(labels)), labels), Remembered()
    while chunk := list(itertools.islice(rows, _DECISIONS_PER_TRANSACTION)):
        decisions = [row for row in chunk if isinstance(row, Decision)]
        known.remember(decisions)
        outcome.blocked += sum(decision.label for decision in decisions)
        outcome.allowed += sum(not decision.label for decision in decisions)
        outcome.failures += [row for row in chunk if isinstance(row, Failure)]
    return outcome


def _labels(memes: MemeList, label: int | None) -> list[int]:
    if label is not None:
        return [label] * len(memes)
    if not isinstance(memes, Manifest) or all(meme.label is None for meme in memes):
        raise ManifestError("the memes have no labels: pass --label 1 to block them all, or --label 0 to allow them")
    return [int(hateful) for hateful in memes.truth()]
