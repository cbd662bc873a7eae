"""The pages of `eval` and `parity`. With `embed`, the limits for decoding them, the worst memes are in the page."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from hcedge.evaluation.accuracy import EvaluationDetails
from hcedge.evaluation.figures import LabelledScores
from hcedge.evaluation.metrics import Confusion, sweep
from hcedge.evaluation.parity import ParityDetails
from hcedge.inference.score_table import Failure
from hcedge.inputs.limits import Limits
from hcedge.reports import tables
from hcedge.reports.markup import contact_sheet, page, sections, tag
from hcedge.reports.plots import BLUE, GREY, RED, dots, line, plot

_WORST = 10
_FAILURES = 100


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
    curves = tag("div", *_curves(scored.where(details.run.scored)), class_="row")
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
    notes = (f"reference {row.reference:.4f}, here {row.variant:.4f}" for row in report.worst_rows)
    worst = contact_sheet("The largest differences", zip(details.worst_memes, notes, strict=True), embed)
    return page("Parity", *sections(tables.parity_sections(report)), scatter, *worst, *_failures(report.failures))


def _curves(scored: LabelledScores) -> Iterator[Element]:
    """For multi-label, over all labels pooled."""
    truth = scored.truth.ravel()
    if truth.all() or not truth.any():
        return
    _, hits, flagged = sweep(truth, scored.scores.ravel())
    recall, false_rate = hits / truth.sum(), (flagged - hits) / np.sum(~truth)
    here = Confusion.count(scored.truth, scored.flagged)
    yield plot(
        "ROC. The dot is the stored threshold",
        "false-positive rate",
        "recall",
        line([0, 1], [0, 1], GREY, 1),
        line(np.append(0, false_rate), np.append(0, recall), BLUE),
        dots([1 - here.mirrored().recall], [here.recall], RED, 5),
    )
    yield plot(
        "Precision and recall",
        "recall",
        "precision",
        line([0, 1], [float(truth.mean())] * 2, GREY, 1),
        line(recall, hits / flagged, BLUE),
        dots([here.recall], [here.precision], RED, 5),
    )


def _failures(failures: list[Failure]) -> list[Element]:
    rows = [(str(failure.id), failure.error) for failure in failures[:_FAILURES]]
    return [tag("h2", f"Failed memes: {len(failures)}"), *sections([[("id", "error"), *rows]])] if rows else []
