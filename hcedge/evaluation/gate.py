"""The parity gate, which decides whether a variant's scores are close enough to the reference's."""

from collections.abc import Sequence

import numpy as np

from hcedge.arrays import Flags, Floats, Integers
from hcedge.bundle.parity import Measure, Parity, Side, Tolerances
from hcedge.bundle.settings import Output, main_outputs
from hcedge.evaluation.intervals import bootstrap, quantile_interval, wilson
from hcedge.evaluation.metrics import auroc, macro, summary

MIN_INT8_ROWS = 100
MIN_OCR_ROWS = 32


TOLERANCES = {
    "fp32": Tolerances(max_difference=1e-4),
    "fp16": Tolerances(
        mean_difference=0.002, p99_difference=0.02, same_decision=0.995, same_when_flagged=0.99, auroc_drop=0.001
    ),
    "int8": Tolerances(
        mean_difference=0.015, p99_difference=0.15, same_decision=0.98, same_when_flagged=0.95, auroc_drop=0.005
    ),
    # With no caption given, a reader that differs in one letter feeds the text tower other tokens. The scores
    # therefore differ by more than rounding alone would explain, and have limits of their own.
    "fp32_ocr": Tolerances(mean_difference=0.002, same_words=0.995),
    "fp16_ocr": Tolerances(mean_difference=0.01, same_decision=0.98, auroc_drop=0.005, same_words=0.98),
    "int8_ocr": Tolerances(mean_difference=0.04, same_decision=0.95, auroc_drop=0.005, same_words=0.88),
}

_FLOORS = ("same_decision", "same_when_flagged", "same_words")


def judge(
    reference: Floats,
    variant: Floats,
    outputs: Sequence[Output],
    truth: Flags | None,
    *,
    precision: str,
    tolerances: Tolerances,
    hardware: str,
    same_words: float | None = None,
) -> Parity:
    """Compare scores of shape [rows, outputs], and for OCR also judge how many words agree.

    The score differences are those of the worst output. The other measures cover the main outputs.
    """
    difference = np.abs(reference - variant)
    tails = np.quantile(difference, 0.99, axis=0)
    measures = {
        "max_difference": Measure(float(difference.max())),
        "mean_difference": Measure(float(difference.mean(axis=0).max())),
        "p99_difference": Measure(float(tails.max()), quantile_interval(difference[:, tails.argmax()], 0.99)),
    }
    thresholds = np.array([output.threshold for output in main_outputs(outputs)])
    reference, variant = reference[:, : len(thresholds)], variant[:, : len(thresholds)]
    before, after = reference >= thresholds, variant >= thresholds
    for name, agreed in (("same_decision", before == after), ("same_when_flagged", (before == after)[before | after])):
        if agreed.size:
            measures[name] = Measure(float(agreed.mean()), wilson(int(agreed.sum()), agreed.size))
    if truth is not None and (drop := _auroc_drop(reference, variant, truth)):
        measures["auroc_drop"] = drop
    if same_words is not None:
        measures["same_words"] = Measure(same_words)
    misses = tuple(name for name, measure in measures.items() if _missed(name, measure, getattr(tolerances, name)))
    too_few = precision == "int8" and len(reference) < MIN_INT8_ROWS
    if same_words is not None:  # One misread word can move a score far, so a few memes cannot fail a reader either.
        too_few = len(reference) < MIN_OCR_ROWS
        misses = () if too_few else misses
    return Parity(
        status="failed" if misses else "inconclusive" if too_few else "passed",
        rows=len(reference),
        hardware=hardware,
        tolerances=tolerances,
        measures=measures,
        misses=misses,
        reference=_side(reference, before, truth),
        variant=_side(variant, after, truth),
        threshold=float(thresholds[0]),
    )


def describe_limit(name: str, limit: float) -> str:
    return f"{'at least' if name in _FLOORS else 'at most'} {limit:g}"


def is_within(name: str, value: float, limit: float) -> bool:
    """Tell whether a measure's value keeps to its limit. NaN does not."""
    return value >= limit if name in _FLOORS else value <= limit


def describe_misses(parity: Parity) -> str:
    limits = {name: describe_limit(name, getattr(parity.tolerances, name)) for name in parity.misses}
    return "; ".join(f"{name} is {parity.measures[name].value:.4g} and must be {limits[name]}" for name in limits)


def _auroc_drop(reference: Floats, variant: Floats, truth: Flags) -> Measure | None:
    def drop(rows: Integers) -> dict[str, float | None]:
        before, after = (macro(auroc, truth[rows], scores[rows]) for scores in (reference, variant))
        return {"drop": None if before is None or after is None else before - after}

    value = drop(np.arange(len(truth)))["drop"]
    return None if value is None else Measure(value, bootstrap(drop, len(truth))["drop"])


def _missed(name: str, measure: Measure, limit: float | None) -> bool:
    return limit is not None and not any(is_within(name, end, limit) for end in measure.interval or [measure.value])


def _side(scores: Floats, flagged: Flags, truth: Flags | None) -> Side:
    found = {} if truth is None else summary(truth, scores, flagged)
    return Side(float(flagged.any(axis=1).mean()), found.get("accuracy"), found.get("weighted_f1"), found.get("auroc"))
