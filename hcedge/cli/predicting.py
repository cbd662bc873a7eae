"""`hcedge predict`: where the memes come from, what scores them, and where the rows go."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from hcedge.cli import options
from hcedge.cli.predictors import open_predictor
from hcedge.host.files import check_free

if TYPE_CHECKING:
    from hcedge.bundle.settings import Output
    from hcedge.manifests import Columns, Manifest, Meme
    from hcedge.manifests.parquet import ParquetMemes
    from hcedge.results.rows import Row

    Listed = list[Meme] | Manifest | ParquetMemes


@click.command()
@click.argument("bundle", type=options.EXISTING)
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
    upstream checkpoint, which then runs in PyTorch.
    """
    from hcedge.host.progress import log

    if output and not form:
        form = {".csv": "csv", ".parquet": "parquet"}.get(output.suffix.lower(), "jsonl")
    if resume and (overwrite or not output):
        raise click.UsageError("--resume needs -o FILE, and no --overwrite.")
    if form == "parquet" and (resume or not output):
        raise click.UsageError("Parquet needs -o FILE, and is written whole: for --resume, write JSON Lines.")
    if actors and not ray:
        raise click.UsageError("--actors needs --ray.")
    listed = _list(memes.absolute() if ray else memes, text, columns)
    total, stdout = len(listed), sys.stdout
    with _on_ray(ray, actors, bundle, listed, **model) if ray else _here(bundle, listed, **model) as job:
        failed = _write(job, listed, output or stdout, form, overwrite, resume)
    if failed:
        log.warning("%d of %d memes failed. Their rows say why", failed, total)
        sys.exit(1)


def _list(memes: Path, text: str | None, columns: Columns) -> Listed:
    from hcedge.inputs import images
    from hcedge.manifests import Manifest, Meme

    if text is not None and (memes.is_dir() or memes.suffix in (".jsonl", ".json", ".csv", ".tsv", ".parquet")):
        raise click.UsageError("--text is the caption of one image, and MEMES is a manifest or folder.")
    if memes.suffix.lower() == ".parquet" or any(memes.glob("*.parquet")):
        from hcedge.manifests.parquet import ParquetMemes

        return ParquetMemes(memes, columns)
    return [Meme(str(memes), memes, text)] if text is not None or images.is_image(memes) else Manifest(memes, columns)


@dataclass(frozen=True)
class _Job:
    outputs: Sequence[Output]
    identity: str
    rows: Callable[[Iterable[Meme], int], Iterator[Row]]
    """From the memes that remain, and how many came before them."""


@contextmanager
def _here(bundle: Path, listed: Listed, **model: Any) -> Iterator[_Job]:
    from hcedge.bundle.index import is_model
    from hcedge.host.machine import usable_cores
    from hcedge.inference.predictor import BATCH_SIZE
    from hcedge.results.rows import predict_rows

    model["device"]["bulk"] = len(listed) >= BATCH_SIZE * model["device"].get("threads", usable_cores())
    with open_predictor(bundle, **model) as predictor:
        yield _Job(
            predictor.outputs,
            predictor.identity,
            lambda memes, done: predict_rows(predictor, memes, len(listed) - done, with_captions=is_model(bundle)),
        )


@contextmanager
def _on_ray(address: str, actors: int | None, bundle: Path, listed: Listed, **model: Any) -> Iterator[_Job]:
    from hcedge.backfill import Backfill, connect
    from hcedge.bundle.index import Bundle

    if isinstance(listed, list) or model["checkpoint"] or model["long_captions"]:
        raise click.UsageError("--ray takes a bundle with no model options, and a manifest, folder or Parquet file.")
    Bundle.read(bundle)  # a wrong folder is named before Ray starts
    with redirect_stdout(sys.stderr), connect(address):  # Ray prints its news, and stdout is for results
        backfill = Backfill(bundle, **model["device"], actors=actors, limits=model["limits"])
        yield _Job(backfill.outputs, backfill.identity, lambda _, done: backfill.rows(listed, done))


def _write(job: _Job, listed: Listed, output: Path | TextIO, form: str | None, overwrite: bool, resume: bool) -> int:
    """Gives the number of rows that failed."""
    from hcedge.results import rows as results
    from hcedge.results.resumable import ResultsFile

    if isinstance(output, Path) and form == "parquet":
        from hcedge.results.parquet import write_results

        check_free(output, overwrite=overwrite)
        return write_results(output, job.rows(listed, 0), job.outputs)
    layouts: dict[str | None, results.JsonLines | results.Csv] = {
        "jsonl": results.JsonLines(),
        "csv": results.Csv(job.outputs),
        "challenge": results.Challenge(),
    }
    if not isinstance(output, Path):
        return results.write_rows(job.rows(listed, 0), output, layouts.get(form))
    file = ResultsFile(output, layouts[form], overwrite, resume)
    remaining = file.remaining(listed, job.identity)
    file.write(job.rows(remaining, file.done))
    return file.failed
