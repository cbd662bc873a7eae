"""The commands that prepare and run a bundle. Given a bundle, none of them needs torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from hcedge.cli import options
from hcedge.cli.info import info
from hcedge.cli.predicting import predict
from hcedge.cli.serving import serve

if TYPE_CHECKING:
    from hcedge.backends import EngineOptions


@click.command()
@click.argument("bundle", type=options.BUNDLE)
@click.option("--device", default="tensorrt", metavar="tensorrt[:N]", help="The GPU to build for.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "fp16", "int8"]), default="auto", help="Only this one.")
@options.engine_options
def build(bundle: Path, device: str, precision: str, engine_options: EngineOptions) -> None:
    """Build a bundle's TensorRT engines for this machine, and check them on its GPU."""
    from hcedge.backends import building
    from hcedge.cli import reports

    reports.print_engines(building.build(bundle, device, precision, engine_options))


COMMANDS = (predict, serve, build, info)
