"""The `review` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options

if TYPE_CHECKING:
    from hcedge.inputs.limits import Limits
    from hcedge.manifests import Columns


@click.command()
@click.argument("bundle", type=options.BUNDLE)
@click.argument("memes", type=options.EXISTING)
@click.option("-o", "--output", type=options.NEW, required=True, metavar="FILE.html", help="The page to write.")
@click.option("--top", type=options.COUNT, metavar="N", help="Keep only the first N uploads in the page's order.")
@options.overwrite
@options.decisions
@options.device
@options.columns
@options.limits
def review(
    bundle: Path,
    memes: Path,
    output: Path,
    top: int | None,
    overwrite: bool,
    decisions: dict[str, Any],
    device: dict[str, Any],
    columns: Columns,
    limits: Limits,
) -> None:
    """Write an offline page on which a moderator blocks or allows uploads.

    MEMES is a folder or a manifest. The page shows flagged uploads first or, where there are labels, those whose label
    is most likely wrong. The decisions download as a manifest for `remember` and `train`.
    """
    from hcedge.host.progress import log
    from hcedge.inference.classifier import Classifier
    from hcedge.manifests.sources import list_memes
    from hcedge.reports.review import review

    listed = list_memes(memes, None, columns, output)
    with Classifier(bundle, **device, **decisions, limits=limits) as classifier:
        result = review(classifier, listed, output, top=top, overwrite=overwrite)
    click.echo(f"Wrote {output}, with {len(result.uploads):,} of {len(listed):,} uploads. Open it in a browser.")
    if result.failures:
        first = result.failures[0]
        log.warning("%d of the uploads have no score. The first is %s: %s", len(result.failures), first.id, first.error)
        sys.exit(1)


COMMANDS = (review,)
