"""Turning the scores of a meme's views into one decision, and naming the model that made it."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from hcedge.arrays import Floats
from hcedge.bundle.index import Bundle, Variant
from hcedge.bundle.settings import Output, Preprocessing, main_outputs
from hcedge.errors import InferenceError
from hcedge.inference.prediction import FailedPrediction, Match, Prediction
from hcedge.inference.towers import Features
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import RULES_VERSION, PreparedMeme

if TYPE_CHECKING:
    from hcedge.inference.known import KnownMemes

Threshold = float | Mapping[str, float]
"""One threshold for every main output, or thresholds by the outputs' names."""

_IDENTITY_CHARACTERS = 32

# These fields describe a bundle, and have no effect on any result. A field that is added later counts by default.
_DESCRIPTIVE = {"format_version", "hcedge_version", "probes", "baseline", "parity", "checked_on", "memory_megabytes"}
_DESCRIPTIVE |= {"checks", "tokenizer_overrides"}


class Decider:
    """Compares scores with thresholds, and lets a known meme override the label. `model` is named in each result."""

    def __init__(self, outputs: Sequence[Output], model: str, known: "KnownMemes | None" = None) -> None:
        self._names = [output.name for output in outputs]
        self._thresholds = [output.threshold for output in outputs]
        self._main = len(main_outputs(outputs))
        self._model = model
        self._known = known

    def decide(
        self, memes: Sequence[PreparedMeme], features: Sequence[Features], scores: Sequence[Floats]
    ) -> list[Prediction]:
        """Decide one batch. Each meme's scores are [views, outputs]."""
        predictions = list(map(self._by_threshold, memes, scores))
        if self._known is not None and (scored := [row for row, found in enumerate(predictions) if not found.error]):
            matches = self._known.match([memes[row] for row in scored], [features[row] for row in scored])
            for row, match in zip(scored, matches, strict=True):
                if match is not None:
                    predictions[row] = self._overridden(predictions[row], match)
        return list(map(_unless_unread, memes, predictions))

    def _by_threshold(self, meme: PreparedMeme, scores: Floats) -> Prediction:
        """Take each output's highest score over the views. For so few numbers, lists are quicker than arrays."""
        rows: list[list[float]] = scores.tolist()
        if not math.isfinite(sum(map(sum, rows))):
            return FailedPrediction(InferenceError("the model gave no finite score"))
        highest = list(map(max, zip(*rows, strict=True)))
        labels = [int(score >= threshold) for score, threshold in zip(highest, self._thresholds, strict=True)]
        by_view = [max(row[: self._main]) for row in rows]
        picture, window = divmod(by_view.index(score := max(by_view)), len(meme.windows))
        return Prediction(
            score=score,
            label=max(labels[: self._main]),
            scores=dict(zip(self._names, highest, strict=True)),
            labels=dict(zip(self._names, labels, strict=True)),
            views=len(rows),
            frame=meme.frame_numbers[picture],
            window=window,
            text=meme.ocr_text,
            match=None,
            model=self._model,
            unread=True if meme.unread else None,
            skipped_scenes=meme.skipped_scenes or None,
        )

    def _overridden(self, prediction: Prediction, match: Match) -> Prediction:
        """A block does not say which of several labels applies, so only then do `labels` stay the model's."""
        decided = self._names[: self._main] if self._main == 1 or not match.label else []
        labels = prediction.labels | dict.fromkeys(decided, match.label)
        return replace(prediction, label=match.label, labels=labels, match=match)


def _unless_unread(meme: PreparedMeme, prediction: Prediction) -> Prediction:
    """A picture can be enough to flag a meme whose text is unread, but only a moderator can call that meme benign."""
    if meme.unread is None or prediction.error or prediction.label or prediction.match:
        return prediction
    cause = copy.copy(meme.unread)
    cause.picture_score = prediction.score
    return FailedPrediction(cause)


def with_threshold(outputs: Sequence[Output], threshold: Threshold | None) -> tuple[Output, ...]:
    """Return the outputs with new thresholds. A wrong name, or a value outside 0 to 1, is a `ValueError`."""
    if threshold is None:
        return tuple(outputs)
    if not isinstance(threshold, Mapping):
        threshold = {output.name: threshold for output in main_outputs(outputs)}
    names = [output.name for output in outputs]
    for name, value in threshold.items():
        if name not in names:
            raise ValueError(f"the model has no output {name!r}. Its outputs are {', '.join(names)}")
        if not 0 <= value <= 1:
            raise ValueError(f"a threshold is a score from 0 to 1, not {value}")
    return tuple(
        msgspec.structs.replace(output, threshold=float(threshold.get(output.name, output.threshold)))
        for output in outputs
    )


def threshold_note(outputs: Sequence[Output], variant: Variant) -> str | None:
    """Say so if the threshold in use is not the one at which the variant passed the gate."""
    measured = variant.parity.threshold
    used = next((output.threshold for output in main_outputs(outputs) if output.threshold != measured), None)
    if measured is None or used is None:
        return None
    return (
        f"The threshold {used:g} differs from the {measured:g} that the bundle's figures were taken at, so its flag "
        "rate, accuracy and agreement of decisions may not hold. Measure them again with `hcedge eval`."
    )


def variant_fingerprint(bundle: Bundle, variant: Variant, limits: Limits) -> str:
    """Hash all that decides a variant's scores: the checksums of its graphs and other files, and its settings."""
    fields = msgspec.structs.asdict(bundle) | msgspec.structs.asdict(variant)
    deciding = {name: value for name, value in fields.items() if name not in {*_DESCRIPTIVE, "variants", "outputs"}}
    return _digest(deciding, limits.frames, float(limits.decoded_megapixels), limits.ocr_steps)


def identity(fingerprint: str, variant: str, outputs: Sequence[Output], settings: Preprocessing) -> str:
    """Return a name that two predictors share only if they run the same model, thresholds and rules for inputs."""
    return _digest(fingerprint, variant, outputs, settings, RULES_VERSION)


def bundle_identity(
    bundle: Bundle, variant: Variant, threshold: Threshold | None = None, limits: Limits | None = None
) -> str:
    """Return the identity that a `Classifier` with these arguments has, without loading it."""
    fingerprint = variant_fingerprint(bundle, variant, limits or Limits())
    return identity(fingerprint, variant.name, with_threshold(bundle.outputs, threshold), bundle.preprocessing)


def _digest(*parts: object) -> str:
    return hashlib.sha256(
        msgspec.json.encode(msgspec.to_builtins(parts, str_keys=True), order="deterministic")
    ).hexdigest()[:_IDENTITY_CHARACTERS]
