"""The commands that prepare and run a bundle. Given a bundle, none of them needs torch."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options
from hcedge.cli.scorers import open_scorer

if TYPE_CHECKING:
    from hcedge.backends import EngineOptions
    from hcedge.manifests import Columns


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.argument("memes", type=options.NEW)
@click.option("--text", help="The caption. MEMES is then one image.")
@click.option("-o", "--output", type=options.NEW, help="Write the results to this file.")
@click.option(
    "--format", "form", type=click.Choice(["jsonl", "csv", "challenge"]), help="By default, by the output's name."
)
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
    with open_scorer(bundle, **model) as scorer:
        layouts: dict[str, results.JsonLines | results.Csv] = {
            "jsonl": results.JsonLines(),
            "csv": results.Csv(scorer.outputs),
            "challenge": results.Challenge(),
        }
        layout = layouts[form or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")]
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


COMMANDS = (predict, build, info)
