"""Choosing a threshold for a target, and tabulating what each threshold does.

Labels and scores are [memes, main outputs]. A meme with no score has NaN, and counts as one that is never flagged.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from hcedge.arrays import Array, Flags, Floats, Interval
from hcedge.errors import HcedgeError
from hcedge.evaluation.intervals import wilson
from hcedge.evaluation.metrics import Confusion, sweep
from hcedge.evaluation.traffic import Traffic, check_prevalence, measure_traffic, mixed
from hcedge.host.progress import log

_TARGETS = {"precision": "precision", "recall": "recall", "fpr": "false-positive rate", "flag_rate": "flag rate"}
_OF_TRAFFIC = ("precision", "flag_rate")
_TABULATED = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_NEXT_TO_NONE = 0.02  # A threshold that gives an answer to under this share of the memes that deserve it is useless.
_RULE_OF_THREE = 3  # If n trials show no error, its rate is under 3 / n with 95% confidence.


class Choice(NamedTuple):
    threshold: float
    miss: str | None = None
    """Why the target is not known to be met. The threshold is then the one that comes closest."""


def require_prevalence(name: str, prevalence: float | None) -> None:
    """Refuse a demand on a figure that depends on the prevalence, if that is not known."""
    if name in _OF_TRAFFIC and prevalence is None:
        raise HcedgeError(
            f"the {_TARGETS[name]} depends on the share of uploads that are hateful, which is far smaller in live "
            "traffic than in labelled sets. Give your traffic's share, as in --prevalence 0.01"
        )


@dataclass(frozen=True)
class OperatingPoint:
    """A fixed threshold, the best F1, or a target for the precision, recall, false-positive rate or flag rate."""

    kind: str
    value: float = 0
    prevalence: float = 0
    """The share of hateful uploads in the traffic that a precision or a flag rate refers to."""

    @classmethod
    def parse(cls, text: str | float, prevalence: float | None = None) -> "OperatingPoint":
        check_prevalence(prevalence)
        if text == "f1":
            return cls("f1")
        kind, _, number = str(text).rpartition("=")
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if not (kind in ("", *_TARGETS) and 0 <= value <= 1):
            forms = ", ".join(f"{target}=X" for target in _TARGETS)
            raise HcedgeError(f"cannot read the threshold {text!r}. Give f1, or one of X, {forms}, with X from 0 to 1")
        require_prevalence(kind, prevalence)
        return cls(kind or "fixed", value, prevalence or 0)

    def __str__(self) -> str:
        traffic = f" at a prevalence of {self.prevalence:g}" if self.kind in _OF_TRAFFIC else ""
        return f"{self.kind}={self.value:g}{traffic}"

    def check(self, truth: Flags | None) -> str | None:
        """Refuse labels that no threshold can be chosen on, and say if they are too few, before anything is scored."""
        if self.kind == "fixed" or (self.kind == "flag_rate" and truth is None):
            return None
        if truth is None or (labels := self._units(truth)).all() or not labels.any():
            raise HcedgeError(f"choosing a threshold by {self.kind} needs labelled memes of both classes")
        shortage = self._shortage(labels, recall=1)
        return shortage[0] if shortage and shortage[1] else None

    def meet(self, truth: Flags | None, scores: Floats) -> Choice:
        """Meet a target with the most flags or the highest recall that it allows, and a recall with the fewest flags.

        A multi-label model's labels share the threshold, because most have too few memes of their own. Memes with no
        labels are taken as a sample of the traffic itself, on which only a flag rate can be measured.
        """
        self.check(truth)
        if self.kind == "fixed":
            return Choice(self.value)
        scores = self._units(scores).astype(float)
        labels = np.zeros(len(scores), bool) if truth is None else self._units(truth)
        levels, hits, flags = sweep(labels[~np.isnan(scores)], scores[~np.isnan(scores)])
        recall, false_rate = hits / max(labels.sum(), 1), (flags - hits) / np.sum(~labels)

        def threshold(level: np.intp) -> float:
            return float(levels[level : level + 2].mean())  # Midway to the next score is clear of any rounding.

        if self.kind == "f1":
            return Choice(threshold(np.argmax(2 * hits / (flags + labels.sum()))))
        flag_rate = mixed(0 if truth is None else self.prevalence, recall, false_rate)
        match self.kind:
            case "recall":
                reached, merit = recall, -flags
            case "precision":
                reached, merit = self.prevalence * recall / flag_rate, hits
            case "fpr":
                reached, merit = false_rate, hits
            case _:
                reached, merit = flag_rate, flags
        shortfall = (self.value - reached if self.kind in ("recall", "precision") else reached - self.value).round(12)
        shortfall = np.where(merit != 0, np.maximum(shortfall, 0), np.inf)  # Catching nothing meets no target.
        best = np.argmax(np.where(shortfall == shortfall.min(), merit, -np.inf))
        message, is_miss = self._shortage(labels, recall[best]) or (None, False)
        if shortfall[best] > 0 and not is_miss:
            also = "" if truth is None or self.kind == "recall" else f" and a recall of {recall[best]:.3g}"
            nearest = f"the threshold {threshold(best):.6g}, with a {_TARGETS[self.kind]} of {reached[best]:.3g}{also}"
            message, is_miss = f"{self} is out of reach. The nearest is {nearest}", True
        if message and not is_miss:
            log.warning("%s", message)
        return Choice(threshold(best), message if is_miss else None)

    def _units(self, cells: Array) -> Array:
        """Traffic is counted in uploads, which any label flags. The other targets pool the labels."""
        return cells.max(axis=1) if self.kind in _OF_TRAFFIC else cells.ravel()

    def _shortage(self, labels: Flags, recall: float) -> tuple[str, bool] | None:
        """Say so if the memes are too few to confirm the target, and whether they are too few even to measure it.

        A target allows errors on some share of one class. It cannot be measured if one meme is more than that share.
        """
        odds = self.prevalence / (1 - self.prevalence)
        allowed = {
            "recall": 1 - self.value,
            "fpr": self.value,
            "flag_rate": self.value / (1 - self.prevalence),
            "precision": odds * (recall or 1) * (1 - self.value) / self.value if self.value else 1,
        }.get(self.kind, 1)
        of_hateful = self.kind == "recall"
        count, kind = int(np.sum(labels == of_hateful)), "hateful" if of_hateful else "harmless"
        if not allowed:
            return f"No number of memes can confirm {self}, so expect errors on others than these {count}", False
        least, enough = (math.ceil(round(errors / allowed, 6)) for errors in (1, _RULE_OF_THREE))
        if count >= enough or allowed >= 1:
            return None
        needs = f"it needs {enough:,} to be confirmed"
        if count >= least:
            return f"{self} is met only roughly on {count:,} {kind} memes: {needs}", False
        return f"{self} cannot be measured on {count:,} {kind} memes: {needs}, and {least:,} for a rough figure", True


def describe_useless(truth: Flags, scores: Floats, threshold: float) -> str | None:
    """Say so if the threshold flags next to none or next to all of these memes, although both classes occur."""
    flagged = scores >= threshold
    if flagged.sum() >= _NEXT_TO_NONE * truth.sum() and np.sum(~flagged) >= _NEXT_TO_NONE * np.sum(~truth):
        return None
    return (
        f"at threshold {threshold:g} the model flags {flagged.any(axis=1).mean():.1%} of {len(scores)} memes, though "
        f"{truth.any(axis=1).mean():.1%} are labelled hateful. Its scores run from {scores.min():.4g} to "
        f"{scores.max():.4g}. Give another --threshold: a number, f1, recall=X or fpr=X"
    )


class ThresholdFigures(msgspec.Struct):
    """What one threshold does. A rate is None if there is no meme to measure it on."""

    threshold: float
    precision: float | None
    """This and the flag rate hold only at these memes' own share of hateful ones."""
    recall: float | None
    false_positive_rate: float | None
    flag_rate: float
    """The share of memes that have any flag. The other rates pool the labels of a multi-label model."""
    intervals: dict[str, Interval]
    traffic: Traffic | None


def threshold_table(
    truth: Flags, scores: Floats, unread: Flags, prevalence: float, also: Iterable[float] = ()
) -> list[ThresholdFigures]:
    """Measure round thresholds and those in `also`. A meme whose text is `unread` has a score only if it is flagged."""

    def measure(threshold: float) -> ThresholdFigures:
        flagged = scores >= threshold
        counts, unscored = Confusion.count(truth, flagged), unread | np.isnan(scores[:, 0])
        shares = {
            "precision": (counts.true_positives, int(flagged.sum())),
            "recall": (counts.true_positives, counts.support),
            "false_positive_rate": (counts.false_positives, counts.mirrored().support),
        }
        return ThresholdFigures(
            threshold=threshold,
            **{name: part / whole if whole else None for name, (part, whole) in shares.items()},
            flag_rate=float(flagged.any(axis=1).mean()),
            intervals={name: wilson(part, whole) for name, (part, whole) in shares.items() if whole},
            traffic=measure_traffic(truth.max(axis=1), flagged.max(axis=1), unscored, prevalence),
        )

    return [measure(threshold) for threshold in sorted({*_TABULATED, *also})]
