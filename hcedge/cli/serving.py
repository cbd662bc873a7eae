"""`hcedge serve`."""

from __future__ import annotations

import os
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
    "--token-file",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    help="Read the bearer token from this file, in place of $HCEDGE_TOKEN.",
)
@click.option("--no-auth", is_flag=True, help="Serve other machines with no bearer token.")
@click.option(
    "--threshold", type=click.FloatRange(0, 1), metavar="X", help="Flag from this score on, not from the bundle's."
)
@click.option("--known", type=options.NEW, metavar="FILE", help="The file of known memes. A missing one is created.")
@click.option(
    "--max-pending", type=options.COUNT, help="Past this many waiting memes, answer 503. By default, at least 64."
)
@click.option(
    "--upload-seconds", type=options.COUNT, help="Drop a request that takes longer to arrive. By default, 30."
)
@click.option(
    "--shutdown-seconds", type=options.COUNT, help="After SIGTERM, wait this long for requests. By default, 60."
)
@options.device
@options.limits
def serve(
    bundle: Path,
    token_file: TextIO | None,
    threshold: float | None,
    known: Path | None,
    device: dict[str, Any],
    limits: Limits,
    **settings: Any,
) -> None:
    """Score memes over HTTP. SIGHUP loads BUNDLE again, and SIGTERM stops the server once it has answered.

    The routes are POST /v1/predict, POST and DELETE /v1/known, and GET /health, /metrics and /openapi.json.
    """
    from hcedge import serving
    from hcedge.inference.classifier import Classifier
    from hcedge.serving.app import check_token

    token = token_file.read() if token_file else os.environ.get("HCEDGE_TOKEN")
    token = token and token.strip()
    try:
        check_token(token)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--token-file" if token_file else "HCEDGE_TOKEN") from None
    load = partial(Classifier, bundle, **device, threshold=threshold, known=known, limits=limits)
    serving.serve(load, token=token, **options.given(**settings))
