"""`hcedge serve`."""

from __future__ import annotations

import os
import re
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click

from hcedge.cli import options
from hcedge.inputs.limits import Limits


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
