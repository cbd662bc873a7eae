"""The commands that prepare and run a bundle. Given a bundle, none of them needs torch."""

from __future__ import annotations

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from hcedge.cli import options
from hcedge.cli.predicting import predict
from hcedge.inputs.limits import Limits

if TYPE_CHECKING:
    from hcedge.backends import EngineOptions


@click.command()
@click.argument("bundle", type=options.EXISTING, required=False)
def info(bundle: Path | None) -> None:
    """Show what this machine can run, and what a bundle holds."""
    from hcedge import __version__
    from hcedge.backends.survey import survey
    from hcedge.bundle.index import Bundle
    from hcedge.cli import reports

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
    from hcedge.backends import building
    from hcedge.cli import reports

    reports.print_engines(building.build(bundle, device, precision, engine_options))


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a token or --no-auth.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--token-file", type=click.File(encoding="utf-8-sig", errors="replace"), help="In place of $HCEDGE_TOKEN."
)
@click.option("--no-auth", is_flag=True, help="Serve other machines with no bearer token.")
@click.option("--max-pending", type=options.COUNT, help="Past this many waiting memes, answer 503. By default, 64.")
@click.option(
    "--upload-seconds", type=options.COUNT, help="Drop a request that takes longer to arrive. By default, 30."
)
@options.device
@options.limits
def serve(bundle: Path, token_file: TextIO | None, device: dict[str, Any], limits: Limits, **settings: Any) -> None:
    """Serve POST /v1/predict, GET /health, /metrics and /openapi.json."""
    from hcedge import serving
    from hcedge.inference.classifier import Classifier

    token = token_file.read() if token_file else os.environ.get("HCEDGE_TOKEN")
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise click.UsageError("The token must be one word of ASCII, and not empty.")
    serving.serve(partial(Classifier, bundle, **device, limits=limits), token=token, **options.given(**settings))


COMMANDS = (predict, serve, build, info)
