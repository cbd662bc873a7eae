"""The commands that run a bundle. Given a bundle, none of them needs torch."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options
from hcedge.limits import Limits

if TYPE_CHECKING:
    from hcedge.backends import EngineOptions
    from hcedge.manifests import Columns
    from hcedge.preprocessing import LongCaptions
    from hcedge.scoring import Scorer


def _open_scorer(
    path: Path, device: dict[str, Any], checkpoint: dict[str, Any], long_captions: LongCaptions | None, limits: Limits
) -> Scorer:
    """A bundle's classifier, or a model's PyTorch reference."""
    from hcedge.bundle import is_model
    from hcedge.classifier import Classifier

    if not is_model(path):
        if checkpoint or long_captions:
            raise click.UsageError("A bundle records its own settings: give model options to `hcedge export`.")
        return Classifier(path, **device, limits=limits)
    if device.get("precision", "auto") not in ("auto", "fp32"):
        raise click.UsageError("A model runs as the FP32 reference: `hcedge export` makes the other precisions.")
    from hcedge_export import Assumptions, load_model

    model = load_model(path, Assumptions(**checkpoint)).adjusted(long_captions=long_captions)
    return model.reference(limits, device.get("device", "auto"), device.get("threads"))


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.argument("memes", type=options.NEW)
@click.option("--text", help="The caption. MEMES is then one image.")
@click.option("-o", "--output", type=options.NEW, help="Write the results to this file.")
@click.option("--format", "form", type=click.Choice(["jsonl", "csv"]), help="By default, by the output's name.")
@click.option("--resume", is_flag=True, help="Go on with an output file that a stopped run began.")
@options.overwrite
@options.device
@options.columns
@options.limits
@options.long_captions
@options.checkpoint
def predict(
    bundle: Path,
    memes: Path,
    text: str | None,
    output: Path | None,
    form: str | None,
    resume: bool,
    overwrite: bool,
    columns: Columns,
    **model: Any,
) -> None:
    """Score one image, or every meme in a manifest or folder. OCR reads a caption that is missing.

    Prints a table on a terminal, and otherwise JSON Lines in input order. BUNDLE may also be a model folder or an
    upstream checkpoint, which then runs in PyTorch.
    """
    from hcedge import images, results
    from hcedge.bundle import is_model
    from hcedge.manifests import Manifest, Meme
    from hcedge.progress import log
    from hcedge.results_file import ResultsFile

    if resume and (overwrite or not output):
        raise click.UsageError("--resume needs -o FILE, and no --overwrite.")
    if text is not None and (memes.is_dir() or memes.suffix in (".jsonl", ".json", ".csv", ".tsv")):
        raise click.UsageError("--text is the caption of one image, and MEMES is a manifest or folder.")
    listed = [Meme(str(memes), memes, text)] if text is not None or images.is_image(memes) else Manifest(memes, columns)
    total = len(listed)
    with _open_scorer(bundle, **model) as scorer:
        csv = form == "csv" or (not form and output and output.suffix.lower() == ".csv")
        layout = results.Csv(scorer.outputs) if csv else results.JsonLines()
        rows_of = partial(results.predict_rows, scorer, with_captions=is_model(bundle))
        if output:
            file = ResultsFile(output, layout, overwrite, resume)
            remaining = file.remaining(listed, scorer.identity)
            file.write(rows_of(remaining, total - file.done))
            failed = file.failed
        else:
            failed = results.write_rows(rows_of(listed, total), sys.stdout, layout if form else None)
    if failed:
        log.warning("%d of %d memes failed. Their rows say why", failed, total)
        sys.exit(1)


@click.command("eval")
@click.argument("bundle", type=options.EXISTING)
@click.argument("memes", type=options.EXISTING, nargs=-1, required=True)
@options.as_json
@options.device
@options.columns
@options.limits
@options.long_captions
@options.checkpoint
def evaluate(bundle: Path, memes: tuple[Path, ...], as_json: bool, columns: Columns, **model: Any) -> None:
    """Measure accuracy, weighted F1 and AUROC on labelled memes.

    BUNDLE may also be a model folder or an upstream checkpoint, which then runs in PyTorch.
    """
    from hcedge import evaluation
    from hcedge.cli import reports
    from hcedge.manifests import Manifest

    with _open_scorer(bundle, **model) as scorer:
        report = evaluation.evaluate(scorer, *(Manifest(path, columns) for path in memes))
    (reports.print_json if as_json else reports.print_evaluation)(report)
    reports.finish(report.failures)


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.argument("memes", type=options.EXISTING)
@click.option(
    "--reference",
    type=options.EXISTING,
    required=True,
    help="The model, or its scores as saved by `hcedge predict MODEL MEMES -o FILE`. Scores need no torch.",
)
@options.as_json
@options.device
@options.columns
@options.limits
@options.checkpoint
def parity(
    bundle: Path,
    memes: Path,
    reference: Path,
    as_json: bool,
    device: dict[str, Any],
    columns: Columns,
    limits: Limits,
    checkpoint: dict[str, Any],
) -> None:
    """Check that a variant gives the PyTorch reference's answers on these memes."""
    from hcedge.bundle import is_model
    from hcedge.classifier import Classifier
    from hcedge.cli import reports
    from hcedge.manifests import Manifest
    from hcedge.parity import compare

    manifest = Manifest(memes, columns)
    with Classifier(bundle, **device, limits=limits) as classifier:
        if is_model(reference):
            from hcedge_export import Assumptions, check_parity

            report = check_parity(classifier, manifest, reference, Assumptions(**checkpoint))
        else:
            report = compare(classifier, manifest, reference)
    (reports.print_json if as_json else reports.print_parity)(report)
    reports.finish(report.failures, passed=report.passed)


@click.command()
@click.argument("bundle", type=options.EXISTING, required=False)
def info(bundle: Path | None) -> None:
    """Show what this machine can run, and what a bundle holds."""
    from hcedge import __version__
    from hcedge.bundle import Bundle
    from hcedge.cli import reports
    from hcedge.survey import survey

    index = Bundle.read(bundle) if bundle else None
    reports.print_sections([("hcedge", __version__), *survey()])
    if bundle and index:
        click.echo()
        reports.print_bundle(index)
        index.verify(bundle)
        click.echo("\nEvery file matches its checksum.")


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.option("--device", default="tensorrt", metavar="tensorrt[:N]", help="The GPU to build for.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "fp16", "int8"]), default="auto", help="Only this one.")
@options.engine_options
def build(bundle: Path, device: str, precision: str, engine_options: EngineOptions) -> None:
    """Build a bundle's TensorRT engines for this machine, and check them on its GPU."""
    from hcedge import building
    from hcedge.cli import reports

    reports.print_engines(building.build(bundle, device, precision, engine_options))


COMMANDS = (predict, evaluate, parity, build, info)
