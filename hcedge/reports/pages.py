"""The pages of `eval` and `parity`. The worst memes are embedded only if `embed` gives limits to decode them with."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from hcedge.evaluation.accuracy import Evaluation, EvaluationDetails
from hcedge.evaluation.figures import LabelledScores
from hcedge.evaluation.metrics import auroc, average_precision, sweep
from hcedge.evaluation.parity import ParityDetails
from hcedge.evaluation.thresholds import ThresholdFigures
from hcedge.inference.score_table import Failure
from hcedge.inputs.limits import Limits
from hcedge.reports import tables
from hcedge.reports.markup import contact_sheet, page, sections, tag
from hcedge.reports.plots import BLUE, GREY, RED, Marker, dots, line, markers, plot

_WORST = 10
_FAILURES = 100
_LEGEND = "Each dot is a threshold, and red is the one in use. Point at a dot for its figures."


def evaluation_page(details: EvaluationDetails, embed: Limits | None) -> str:
    scored = details.scored
    headline, metrics, *rest = sections(tables.evaluation_sections(details.evaluation))
    wrong = np.where(scored.flagged != scored.truth, np.abs(scored.scores - scored.thresholds), np.nan)
    sheets = []
    for title, kind in (("Missed, the lowest scores first", scored.truth), ("Wrongly flagged", ~scored.truth)):
        distance = np.nan_to_num(np.where(kind, wrong, np.nan), nan=-1)
        rows = [row for row in np.argsort(-distance.max(axis=1))[:_WORST] if distance[row].max() >= 0]
        outputs = distance.argmax(axis=1)
        notes = [f"{scored.outputs[outputs[row]].name}: {scored.scores[row, outputs[row]]:.3f}" for row in rows]
        sheets += (
            contact_sheet(title, zip((details.memes[row] for row in rows), notes, strict=True), embed) if rows else []
        )
    plots = list(_curves(scored.where(details.run.scored), details.evaluation))
    curves = tag("div", *plots, *([tag("p", _LEGEND)] if plots else []), class_="row")
    return page("Evaluation", headline, metrics, curves, *rest, *sheets, *_failures(details.evaluation.failures))


def parity_page(details: ParityDetails, embed: Limits | None) -> str:
    report, threshold = details.report, details.thresholds[0]
    changed = (details.reference >= details.thresholds) != (details.variant >= details.thresholds)
    scatter = plot(
        "Scores. Red is a changed decision",
        "reference",
        report.variant,
        line([threshold, threshold], [0, 1], GREY, 1),
        line([0, 1], [threshold, threshold], GREY, 1),
        dots(details.reference[~changed], details.variant[~changed], BLUE, 2),
        dots(details.reference[changed], details.variant[changed], RED, 3.5),
    )
    notes = (f"reference {row.reference:.4f}\nhere {row.variant:.4f}" for row in report.worst_rows)
    worst = contact_sheet("The largest differences", zip(details.worst_memes, notes, strict=True), embed)
    return page("Parity", *sections(tables.parity_sections(report)), scatter, *worst, *_failures(report.failures))


def _curves(scored: LabelledScores, evaluation: Evaluation) -> Iterator[Element]:
    """Draw the ROC and precision-recall curves, with the table's thresholds on them. Several labels are pooled."""
    truth, scores = scored.truth.ravel(), scored.scores.ravel()
    if truth.all() or not truth.any():
        return
    _, hits, flagged = sweep(truth, scores)
    recall, false_rate = hits / truth.sum(), (flagged - hits) / np.sum(~truth)
    in_use_first = sorted(evaluation.thresholds, key=lambda row: row.threshold != evaluation.threshold)
    rows = [row for row in in_use_first if row.precision is not None]

    def marker(row: ThresholdFigures, x: float | None, y: float | None) -> Marker:
        details = (
            f"Threshold {row.threshold:.4g}: precision {tables.percent(row.precision)}, "
            f"recall {tables.percent(row.recall)}, false-positive rate {tables.percent(row.false_positive_rate)}, "
            f"flag rate {tables.percent(row.flag_rate)}"
        )
        if traffic := row.traffic:
            details += f"\nIn traffic that is {tables.share(traffic.prevalence)} hateful: "
            details += f"precision {tables.percent(traffic.precision)}, flag rate {tables.percent(traffic.flag_rate)}"
        return Marker(x or 0, y or 0, f"{row.threshold:.2g}", details, RED if row is in_use_first[0] else BLUE)

    pooled = "Pooled " if len(scored.outputs) > 1 else ""
    chance, roc = ([0.0, 1.0], [0.0, 1.0]), (np.append(0, false_rate), np.append(0, recall))
    yield plot(
        f"{pooled}ROC: area {tables.percent(auroc(truth, scores))}",
        "false-positive rate",
        "recall",
        line(*chance, GREY, 1),
        line(*roc, BLUE),
        markers((marker(row, row.false_positive_rate, row.recall) for row in rows), chance, roc),
    )
    chance, curve = ([0.0, 1.0], [float(truth.mean())] * 2), (recall, hits / flagged)
    yield plot(
        f"Precision at {tables.share(float(truth.mean()))} {'positive' if pooled else 'hateful'}: "
        f"average {tables.percent(average_precision(truth, scores))}",
        "recall",
        f"{pooled.lower()}precision on these memes",
        line(*chance, GREY, 1),
        line(*curve, BLUE),
        markers((marker(row, row.recall, row.precision) for row in rows), chance, curve),
    )


def _failures(failures: list[Failure]) -> list[Element]:
    rows = [(str(failure.id), failure.error) for failure in failures[:_FAILURES]]
    return [tag("h2", f"Failed memes: {len(failures)}"), *sections([[("id", "error"), *rows]])] if rows else []
