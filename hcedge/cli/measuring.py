"""The commands that measure a bundle. Given bundles and saved scores, they need no torch."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options
from hcedge.cli.predictors import open_predictor, open_reference
from hcedge.host.files import check_free, write_whole
from hcedge.inputs.limits import Limits

if TYPE_CHECKING:
    from hcedge.manifests import Columns

UNDER_FLOOR = 5
"""The exit status if a metric is under its floor."""

prevalence = click.option(
    "--prevalence",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="X",
    help="The share of your uploads that is hateful, such as 0.01. Precision and the flag rate then refer to that "
    "traffic. train and export store it in the model.",
)


@click.command("eval")
@click.argument("bundle", type=options.BUNDLE)
@click.argument("memes", type=options.EXISTING, nargs=-1, required=True)
@click.option("--slice", "slices", multiple=True, metavar="COLUMN", help="Also give figures for each value of this.")
@click.option("--against", type=options.BUNDLE, metavar="OLD", help="An older bundle or model to compare with.")
@click.option("--edits", is_flag=True, help="Also report how many decisions survive cropping, padding and screenshots.")
@click.option("--submission", type=options.NEW, metavar="FILE.csv", help="Also write the challenge's id,proba,label.")
@options.threshold
@prevalence
@click.option("--benign", type=options.EXISTING, metavar="FOLDER", help="Ordinary uploads, to count as not hateful.")
@click.option("--floor", "floors", multiple=True, metavar="METRIC=X", help="Exit with 5 under this, as in auroc=0.9.")
@click.option("--known", type=options.EXISTING, metavar="FILE", help="Let these known memes override the model.")
@options.as_json
@options.page
@options.device
@options.columns
@options.limits
@options.long_captions
@options.checkpoint
def evaluate(
    bundle: Path,
    memes: tuple[Path, ...],
    slices: tuple[str, ...],
    against: Path | None,
    edits: bool,
    submission: Path | None,
    threshold: str | None,
    prevalence: float | None,
    benign: Path | None,
    floors: tuple[str, ...],
    known: Path | None,
    as_json: bool,
    page: options.Page,
    columns: Columns,
    **model: Any,
) -> None:
    """Measure accuracy, F1, AUROC and more on labelled memes, for each manifest and pooled.

    BUNDLE may also be a model folder or an upstream checkpoint, which then runs in PyTorch. The exit status is 5 if a
    metric is under its floor, and otherwise 1 if a labelled meme has no score or the threshold's target is missed.
    """
    from hcedge.cli import reports
    from hcedge.evaluation import accuracy
    from hcedge.evaluation.floors import METRICS
    from hcedge.manifests import Manifest
    from hcedge.reports.pages import evaluation_page
    from hcedge.reports.tables import evaluation_sections
    from hcedge.results.rows import Challenge

    if submission:
        check_free(submission, overwrite=page.overwrite)
    least = options.named_numbers("--floor", floors, list(METRICS))
    manifests = [Manifest(path, columns).with_images() for path in memes]
    with (
        open_predictor(bundle, **model, decisions=options.given(known=known)) as predictor,
        open_predictor(against, model["device"], {}, None, model["limits"]) if against else nullcontext() as old,
    ):
        details = accuracy.evaluate_in_detail(
            predictor,
            *manifests,
            threshold=threshold,
            prevalence=prevalence,
            benign=benign,
            floors=least,
            slices=slices,
            against=old,
            edits=edits,
        )
    report = details.evaluation
    reports.show(report, evaluation_sections(report), as_json=as_json)
    page.write(partial(evaluation_page, details), model["limits"])
    if submission:
        layout, results = Challenge(), zip(details.memes, details.predictions[: sum(map(len, manifests))], strict=False)
        lines = (layout.line({"id": meme.id} | result.to_dict()) for meme, result in results)
        write_whole(submission, "\n".join([layout.header, *lines, ""]).encode())
    failures = list(dict.fromkeys(report.failures + (report.against.failures if report.against else [])))
    problems = [*filter(None, [report.missed_target]), *report.missed_floors]
    reports.finish(failures, *problems, passed=not problems, status=UNDER_FLOOR if report.missed_floors else 1)


@click.command()
@click.argument("bundle", type=options.BUNDLE)
@click.argument("memes", type=options.EXISTING)
@click.option(
    "--reference",
    type=options.EXISTING,
    required=True,
    help="The model, or its scores as saved by `hcedge predict MODEL MEMES -o FILE`. Scores need no torch.",
)
@options.as_json
@options.page
@options.device
@options.columns
@options.limits
@options.checkpoint
def parity(
    bundle: Path,
    memes: Path,
    reference: Path,
    as_json: bool,
    page: options.Page,
    device: dict[str, Any],
    columns: Columns,
    limits: Limits,
    checkpoint: dict[str, Any],
) -> None:
    """Check that a variant gives the PyTorch reference's answers on these memes."""
    from hcedge.cli import reports
    from hcedge.evaluation.parity import compare
    from hcedge.inference.classifier import Classifier
    from hcedge.manifests import Manifest
    from hcedge.reports.pages import parity_page
    from hcedge.reports.tables import parity_sections, worst_rows

    manifest = Manifest(memes, columns).with_images()
    with Classifier(bundle, **device, limits=limits) as classifier:
        details = compare(classifier, manifest, reference, partial(open_reference, classifier, checkpoint))
    report = details.report
    reports.show(report, [*parity_sections(report), worst_rows(report)], as_json=as_json)
    page.write(partial(parity_page, details), limits)
    reports.finish(report.failures, passed=report.passed)


COMMANDS = (evaluate, parity)
