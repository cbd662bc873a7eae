"""The `hcedge info` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hcedge.cli import options


@click.command()
@click.argument("bundle", type=options.BUNDLE, required=False)
@options.as_json
def info(bundle: Path | None, as_json: bool) -> None:
    """Show what this machine can run, and what a bundle or a model folder holds. A bundle's files are verified."""
    from hcedge import __version__
    from hcedge.backends.survey import survey
    from hcedge.bundle.hub import is_on_hub
    from hcedge.bundle.index import Bundle, is_model
    from hcedge.bundle.models import ModelSummary
    from hcedge.cli import reports
    from hcedge.host.progress import log, printable
    from hcedge.inference.decisions import threshold_note

    model = ModelSummary.read(bundle) if bundle and is_model(bundle) else None
    index = Bundle.read(bundle) if bundle and not model else None
    machine: dict[str, Any] = dict(survey())
    if not as_json:
        reports.print_sections([("hcedge", __version__), *((name, str(support)) for name, support in machine.items())])
        if model:
            click.echo("\n".join(["", *map(printable, model.describe())]))
        if index:
            click.echo()
            reports.print_bundle(index)
    verified = False
    if bundle and index:
        if note := threshold_note(index.outputs, index.variants[0]):
            log.warning("%s", note)
        if verified := not is_on_hub(bundle):  # That would fetch every variant.
            index.verify(bundle)
    if as_json:
        reports.print_json(
            {"hcedge": __version__, "machine": machine, "model": model, "bundle": index, "verified": verified}
        )
    elif index:
        click.echo("\nEvery file matches its checksum." if verified else "\nEach file is verified when it is fetched.")
