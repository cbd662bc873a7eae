"""`hcedge serve`."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click

from hcedge.cli import options
from hcedge.inputs.limits import Limits

_TOKEN_FILE = click.File(encoding="utf-8-sig", errors="replace")


@click.command()
@click.argument("bundle", type=options.BUNDLE)
@click.option("--host", help="By default, 127.0.0.1. Any but loopback needs a token or --no-auth.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default, 8000. 0 takes a free one.")
@click.option(
    "--unix-socket",
    type=click.Path(path_type=Path),
    help="Listen here, for this user and its group. A port is then opened only if --host or --port is given.",
)
@click.option("--token-file", type=_TOKEN_FILE, help="Read the token from this file, in place of $HCEDGE_TOKEN.")
@click.option(
    "--moderator-token-file",
    type=_TOKEN_FILE,
    help="Only this token may then use /v1/known. It is read in place of $HCEDGE_MODERATOR_TOKEN.",
)
@click.option("--no-auth", is_flag=True, help="Serve other machines with no bearer token.")
@click.option(
    "--threshold", type=click.FloatRange(0, 1), metavar="X", help="Flag from this score on, not from the bundle's."
)
@click.option("--known", type=options.NEW, metavar="FILE", help="The file of known memes. The first start creates it.")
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
    moderator_token_file: TextIO | None,
    threshold: float | None,
    known: Path | None,
    device: dict[str, Any],
    limits: Limits,
    **settings: Any,
) -> None:
    """Score memes over HTTP. SIGHUP loads BUNDLE again, and SIGTERM stops the server once it has answered.

    The routes are /v1/predict, OpenAI's /v1/moderations, the Open Inference Protocol under /v2, /v1/known, /health and
    /metrics. /openapi.json describes them.
    """
    from hcedge import serving
    from hcedge.inference.classifier import Classifier
    from hcedge.serving.tokens import Tokens

    try:
        tokens = Tokens(_token(token_file, "HCEDGE_TOKEN"), _token(moderator_token_file, "HCEDGE_MODERATOR_TOKEN"))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    load = partial(Classifier, bundle, **device, threshold=threshold, known=known, limits=limits)
    serving.serve(load, token=tokens.client, moderator_token=tokens.moderator, **options.given(**settings))


def _token(file: TextIO | None, variable: str) -> str | None:
    token = file.read() if file else os.environ.get(variable)
    return token and token.strip()
