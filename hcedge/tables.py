"""Reports as rows of text, and rows as a terminal or Markdown table. The first row is the header."""

from collections.abc import Iterable, Sequence

from hcedge.bundle import Variant
from hcedge.evaluation import Evaluation
from hcedge.gate import Parity, describe_limit
from hcedge.progress import printable

Table = Sequence[Sequence[str]]

_MEASURES = {
    "max_difference": "largest score difference",
    "mean_difference": "mean score difference",
    "p99_difference": "99th percentile",
    "same_decision": "same decision",
    "same_when_flagged": "same, where either side flags",
    "auroc_drop": "AUROC drop",
}


def aligned(table: Table) -> str:
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown(table: Table) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (table[0], ["---"] * len(table[0]), *table[1:]))


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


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
        limit = getattr(parity.tolerances, name)
        interval = "{:.4g} to {:.4g}".format(*measure.interval) if measure.interval else ""
        verdict = (
            ("", "") if limit is None else (describe_limit(name, limit), "MISSED" if name in parity.misses else "ok")
        )
        rows.append((_MEASURES[name], f"{measure.value:.4g}", interval, *verdict))
    return rows


def side_rows(parity: Parity, variant: str) -> Table:
    return [("", "flag rate", "accuracy", "weighted F1", "AUROC")] + [
        (name, *map(percent, (side.flag_rate, side.accuracy, side.weighted_f1, side.auroc)))
        for name, side in (("reference", parity.reference), (variant, parity.variant))
    ]


def metric_rows(evaluation: Evaluation) -> Table:
    return [("", "accuracy", "weighted F1", "AUROC")] + [
        (name, *map(percent, (figures.accuracy, figures.weighted_f1, figures.auroc)))
        for name, figures in ((evaluation.variant, evaluation), ("always the majority", evaluation.majority_baseline))
    ]


def confusion_rows(evaluation: Evaluation) -> Table:
    counts = evaluation.confusion
    return [
        ("", "passed", "flagged"),
        ("not hateful", str(counts.true_negatives), str(counts.false_positives)),
        ("hateful", str(counts.false_negatives), str(counts.true_positives)),
    ]
