"""The `hcedge predict` command."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options
from hcedge.cli.predictors import open_predictor

if TYPE_CHECKING:
    from hcedge.backfill import Backfill
    from hcedge.manifests import Columns
    from hcedge.manifests.sources import MemeList


@click.command()
@click.argument("bundle", type=options.BUNDLE)
@click.argument("memes", type=options.NEW)
@click.option("--text", help="The caption. MEMES is then one image.")
@click.option("-o", "--output", type=options.NEW, help="Write the results to this file.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "csv", "challenge", "parquet"]),
    help="By default, by the output's name.",
)
@click.option("--resume", is_flag=True, help="Go on with an output file that a stopped run began.")
@options.overwrite
@click.option("--ray", is_flag=False, flag_value="local", metavar="[ADDRESS]", help="Score on a Ray cluster.")
@click.option("--actors", type=options.COUNT, help="With --ray. By default, one for each GPU, or else each core.")
@options.device
@options.decisions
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
    ray: str | None,
    actors: int | None,
    columns: Columns,
    **model: Any,
) -> None:
    """Score one image, or every meme in a manifest, folder or Parquet file. OCR reads a caption that is missing.

    Prints a table on a terminal, and otherwise JSON Lines in input order. BUNDLE may also be a model folder or an
    upstream checkpoint, which then runs in PyTorch and takes the options that `hcedge export --help` lists for it.
    """
    from hcedge.bundle.index import is_model
    from hcedge.host.machine import usable_cores
    from hcedge.host.progress import log
    from hcedge.manifests.sources import list_memes
    from hcedge.results.writing import choose_format, write_results

    form = choose_format(output, form, overwrite=overwrite, resume=resume)
    if actors and not ray:
        raise click.UsageError("--actors needs --ray.")
    listed = list_memes(memes.absolute() if ray else memes, text, columns, output)
    total, target = len(listed), output or sys.stdout
    if not ray:
        model["device"]["bulk"] = 2 * total > model["device"].get("threads", usable_cores())
    with _on_ray(ray, actors, bundle, listed, **model) if ray else open_predictor(bundle, **model) as predictor:
        failed = write_results(
            predictor, listed, target, format=form, overwrite=overwrite, resume=resume, with_captions=is_model(bundle)
        )
    if failed:
        log.warning("%d of %d memes failed. Their rows say why", failed, total)
        sys.exit(1)


@contextmanager
def _on_ray(address: str, actors: int | None, bundle: Path, listed: MemeList, **model: Any) -> Iterator[Backfill]:
    from hcedge.backfill import Backfill, connect
    from hcedge.bundle.index import Bundle

    if isinstance(listed, list) or model["checkpoint"] or model["long_captions"]:
        raise click.UsageError("--ray takes a bundle with no model options, and a manifest, folder or Parquet file.")
    Bundle.read(bundle)  # A wrong folder is reported before Ray starts.
    with redirect_stdout(sys.stderr), connect(address):  # Ray prints its news, and stdout is for results.
        yield Backfill(bundle, **model["device"], **model["decisions"], actors=actors, limits=model["limits"])
