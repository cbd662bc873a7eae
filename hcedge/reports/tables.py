"""Turning reports into rows of text, and rows into a terminal or Markdown table. The first row is the header."""

import math
from collections.abc import Iterable, Mapping, Sequence

from hcedge.arrays import Interval
from hcedge.bundle.index import Variant
from hcedge.bundle.parity import Parity
from hcedge.evaluation.accuracy import Benign, Comparison, Evaluation
from hcedge.evaluation.drift import DRIFT_LIMIT, MIN_MEMES, Drift
from hcedge.evaluation.figures import Figures
from hcedge.evaluation.gate import describe_limit, is_within
from hcedge.evaluation.parity import ParityReport
from hcedge.evaluation.survival import Survival
from hcedge.evaluation.thresholds import ThresholdFigures
from hcedge.evaluation.traffic import Traffic
from hcedge.host.progress import printable

Table = Sequence[Sequence[str]]
Section = str | Table

_METRICS = {
    "accuracy": "accuracy",
    "weighted_f1": "weighted F1",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "auroc": "AUROC",
    "average_precision": "average precision",
}
_TRAFFIC = {
    "precision": "precision",
    "recall": "recall",
    "flag_rate": "flag rate",
    "false_flags_per_1000": "false flags per 1,000 uploads",
    "reviews_per_1000": "flagged or unscored per 1,000",
}
_MEASURES = {
    "max_difference": "largest score difference",
    "mean_difference": "mean score difference",
    "p99_difference": "99th percentile",
    "same_decision": "same decision",
    "same_when_flagged": "same, where either side flags",
    "auroc_drop": "AUROC drop",
    "same_words": "same words",
}


def aligned(table: Table) -> str:
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown(table: Table) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (table[0], ["---"] * len(table[0]), *table[1:]))


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def percent_range(interval: Interval) -> str:
    """Round the ends outwards, so that a narrow interval never reads as a single point."""
    low, high = (round(1000 * bound, 6) for bound in interval)
    return f"{math.floor(low) / 10:.1f}% to {math.ceil(high) / 10:.1f}%"


def share(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _estimate(figures: Figures | ThresholdFigures | Traffic, name: str) -> str:
    """Give a figure with its interval, if it has one."""
    value, interval = getattr(figures, name), figures.intervals.get(name)
    if name.endswith("_per_1000"):
        return f"{value:.1f}" + (" ({:.1f} to {:.1f})".format(*interval) if interval else "")
    return percent(value) + (f" ({percent_range(interval)})" if interval else "")


def variant_rows(variants: Iterable[Variant]) -> Table:
    header = ("variant", "size", "memory", "checked on", "mean difference", "largest", "same decision", "flag rate")
    return [header] + [
        (
            variant.name,
            f"{variant.megabytes:.0f} MB",
            f"~{variant.memory_megabytes} MB",
            f"{variant.parity.rows} {variant.checked_on}",
            f"{variant.parity.measures['mean_difference'].value:.2g}",
            f"{variant.parity.measures['max_difference'].value:.2g}",
            percent(variant.parity.measures["same_decision"].value),
            percent(variant.parity.variant.flag_rate),
        )
        for variant in variants
    ]


def measure_rows(parity: Parity) -> Table:
    rows = [("measure", "value", "95% interval", "limit", "")]
    for name, measure in parity.measures.items():
        interval = "{:.4g} to {:.4g}".format(*measure.interval) if measure.interval else ""
        judged = "", ""
        if (limit := getattr(parity.tolerances, name)) is not None:
            verdict = "ok" if is_within(name, measure.value, limit) else "past the limit, but not conclusively"
            judged = describe_limit(name, limit), "MISSED" if name in parity.misses else verdict
        rows.append((_MEASURES[name], f"{measure.value:.4g}", interval, *judged))
    return rows


def parity_sections(report: ParityReport) -> list[Section]:
    parity = report.parity
    cosines = ", ".join(f"{tower} {cosine:.4f}" for tower, cosine in parity.feature_cosines.items())
    sides = [
        (name, *map(percent, (side.flag_rate, side.accuracy, side.weighted_f1, side.auroc)))
        for name, side in (("reference", parity.reference), (report.variant, parity.variant))
    ]
    sections: list[Section] = [
        f"{report.variant} against the reference on {parity.rows} memes: {parity.status.upper()}\n"
        f"Model: {report.model}\nRun on {parity.hardware}" + (f"\nMean feature cosine: {cosines}" if cosines else ""),
        measure_rows(parity),
        [("", "flag rate", "accuracy", "weighted F1", "AUROC"), *sides],
    ]
    if report.ocr is not None:
        headline = f"With captions read by OCR, on {report.ocr.rows} memes: {report.ocr.status.upper()}"
        sections += [headline, measure_rows(report.ocr)]
    return sections


def worst_rows(report: ParityReport) -> Table:
    rows = [(str(row.id), f"{row.reference:.4f}", f"{row.variant:.4f}") for row in report.worst_rows[:5]]
    return [("worst rows", "reference", report.variant), *rows]


def metric_rows(evaluation: Evaluation) -> Table:
    def row(name: str) -> tuple[str, ...]:
        interval = percent_range(evaluation.intervals[name]) if name in evaluation.intervals else ""
        return _METRICS[name], percent(getattr(evaluation, name)), interval, percent(evaluation.majority_baseline[name])

    return [("", evaluation.variant, "95% interval", "always the majority"), *map(row, evaluation.majority_baseline)]


def evaluation_sections(evaluation: Evaluation, what: str = "memes") -> list[Section]:
    counts = evaluation.confusion
    sections: list[Section] = [
        _evaluation_headline(evaluation, what),
        metric_rows(evaluation),
        [("class", "memes", "precision on these memes", "recall", "F1")]
        + [(c.name, str(c.support), *map(percent, (c.precision, c.recall, c.f1))) for c in evaluation.classes],
        [
            ("" if evaluation.micro_f1 is None else "over all labels", "passed", "flagged"),
            ("labelled 0", str(counts.true_negatives), str(counts.false_positives)),
            ("labelled 1", str(counts.false_negatives), str(counts.true_positives)),
        ],
        *_traffic_sections(evaluation),
        _threshold_rows(evaluation),
    ]
    sections += [_describe_benign(evaluation.benign)] if evaluation.benign else []
    sections += [_describe_drift(evaluation.drift)] if evaluation.drift else []
    breakdowns = [("manifest", evaluation.manifests), *evaluation.slices.items()]
    sections += [_breakdown_rows(title, parts) for title, parts in breakdowns if parts]
    if evaluation.confounders:
        rows = [
            (name.replace("_", " "), str(found.pairs), percent(found.both_right), percent(found.accuracy))
            for name, found in evaluation.confounders.items()
        ]
        sections.append([("confounders, with opposite labels", "pairs", "both right", "accuracy"), *rows])
    if evaluation.duplicates:
        extra = sum(len(ids) - 1 for ids in evaluation.duplicates)
        first = ", ".join(map(printable, evaluation.duplicates[0][:3]))
        sections.append(f"Rows that repeat another's image and caption, and count again: {extra}. The first: {first}")
    sections += _survival_sections(evaluation.survival) if evaluation.survival else []
    return sections + (_comparison_sections(evaluation.against) if evaluation.against else [])


def _evaluation_headline(evaluation: Evaluation, what: str) -> str:
    failed = f", and {len(evaluation.failures)} more that failed" if evaluation.failures else ""
    seen = evaluation.seen_in_training
    lines = [
        f"{evaluation.variant} at threshold {evaluation.threshold:.4g} on {evaluation.rows} {what}{failed}",
        f"Model: {evaluation.model}",
        evaluation.threshold_note,
        f"Known memes made {evaluation.matches} of the decisions." if evaluation.matches else None,
        f"The model was trained on {seen} of these memes' images, so the figures flatter it." if seen else None,
    ]
    return "\n".join(filter(None, lines))


def _traffic_sections(evaluation: Evaluation) -> list[Section]:
    own, traffic = evaluation.own_share, evaluation.traffic
    if own is None or traffic is None:
        return ["Figures for live traffic need both hateful and harmless memes."]
    header = (
        "with 95% intervals",
        f"these memes, {share(own.prevalence)} hateful",
        f"{'your traffic' if evaluation.prevalence else 'traffic, if'} {share(traffic.prevalence)} hateful",
    )
    rows = [(title, _estimate(own, name), _estimate(traffic, name)) for name, title in _TRAFFIC.items()]
    advice = "Precision and the flag rate depend on the share of hateful uploads. Give your own with --prevalence."
    return [[header, *rows], *([] if evaluation.prevalence else [advice])]


def _threshold_rows(evaluation: Evaluation) -> Table:
    """Show precision and the flag rate for the stated traffic. Without one, show the memes' own beside those at 1%."""

    def cells(row: ThresholdFigures) -> dict[str, str]:
        in_use = " (in use)" if row.threshold == evaluation.threshold else ""
        found = {
            "threshold, without known memes" if evaluation.matches else "threshold": f"{row.threshold:.4g}{in_use}",
            "recall": _estimate(row, "recall"),
            "false-positive rate": percent(row.false_positive_rate),
        }
        if not (evaluation.prevalence and row.traffic):
            found |= {"precision here": percent(row.precision), "flag rate here": percent(row.flag_rate)}
        if row.traffic:
            at = f"at {share(row.traffic.prevalence)}"
            found[f"precision {at}"] = _estimate(row.traffic, "precision")
            found[f"flag rate {at}"] = percent(row.traffic.flag_rate)
            found[f"false flags per 1,000 {at}"] = _estimate(row.traffic, "false_flags_per_1000")
        return found

    rows = list(map(cells, evaluation.thresholds))
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _describe_benign(benign: Benign) -> str:
    flagged, refused = benign.flagged, [failure.id for failure in benign.refused]
    lines = [
        f"Of {benign.uploads} ordinary uploads, {len(flagged)} are flagged ({percent(len(flagged) / benign.uploads)}, "
        f"from {percent_range(benign.interval)}) and {len(refused)} are refused with no score."
    ]
    for kind, ids in (("flagged", flagged), ("refused", refused)):
        lines += [f"The first that are {kind}: {', '.join(map(printable, ids[:5]))}"] if ids else []
    return "\n".join(lines)


def _describe_drift(drift: Drift) -> str:
    at_export = "" if drift.baseline_flag_rate is None else f", against {percent(drift.baseline_flag_rate)} at export"
    if drift.distance is not None:
        verdict = "unlike those at export, so the model may not know them" if drift.drifted else "like those at export"
        distance = (
            f"{drift.distance:.2f} (image {drift.image_distance:.2f}, text {drift.text_distance:.2f}), "
            f"against a limit of {DRIFT_LIMIT}. These memes are {verdict}."
        )
    elif drift.baseline_flag_rate is None:
        distance = "not measured. It needs a bundle that was exported with memes."
    else:
        distance = f"not measured. It needs at least {MIN_MEMES} memes."
    flags = f"Flag rate on these memes: {percent(drift.flag_rate)}{at_export}"
    return f"Drift: {distance}\n{flags}\nRefused for unread text: {percent(drift.unread_share)}"


def _survival_sections(survival: Survival) -> list[Section]:
    rows = [
        (
            name.replace("_", " "),
            percent(edit.still_flagged),
            percent_range(edit.interval),
            percent(edit.same_decision),
            percent(edit.false_positive_rate),
            str(edit.failed),
        )
        for name, edit in survival.edits.items()
    ]
    return [
        f"Before any edit, {survival.rightly_flagged} memes are rightly flagged, "
        f"and the false-positive rate is {percent(survival.false_positive_rate)}.",
        [("edit", "still flagged", "95% interval", "same decision", "false-positive rate", "failed"), *rows],
    ]


def _breakdown_rows(title: str, parts: Mapping[str, Figures]) -> Table:
    names = ("accuracy", "weighted_f1" if next(iter(parts.values())).micro_f1 is None else "micro_f1", "auroc")
    return [(title, "memes", *(_METRICS[name] for name in names), "recall", "false-positive rate")] + [
        (
            part,
            str(figures.rows),
            *(_estimate(figures, name) for name in names),
            percent(figures.confusion.recall if figures.confusion.support else None),
            percent(figures.confusion.false_positive_rate),
        )
        for part, figures in parts.items()
    ]


def _comparison_sections(comparison: Comparison) -> list[Section]:
    rows = [
        (
            _METRICS[name],
            percent(change.new),
            percent(change.old),
            f"{100 * change.difference:+.1f}",
            "{:+.1f} to {:+.1f}".format(*(100 * bound for bound in change.interval)),
        )
        for name, change in comparison.metrics.items()
    ]
    return [
        f"Against the older model {comparison.model} ({comparison.variant}): "
        f"{comparison.changed_decisions} of {comparison.rows} decisions change",
        [("", "new", "old", "points", "paired 95% interval"), *rows],
    ]
