"""The moderators' commands: `remember`, `forget` and `why`. None of them needs torch."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options

if TYPE_CHECKING:
    from hcedge.inputs.limits import Limits
    from hcedge.manifests import Columns

_KNOWN_HELP = "The file of known memes."


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.argument("memes", type=options.EXISTING)
@click.option(
    "--known", type=options.NEW, required=True, metavar="FILE", help=f"{_KNOWN_HELP} It is created if missing."
)
@click.option(
    "--label", type=click.IntRange(0, 1), help="1 blocks all of MEMES and 0 allows them, whatever their labels."
)
@click.option("--text", help="The caption. MEMES is then one image.")
@options.device
@options.columns
@options.limits
def remember(
    bundle: Path,
    memes: Path,
    known: Path,
    label: int | None,
    text: str | None,
    device: dict[str, Any],
    columns: Columns,
    limits: Limits,
) -> None:
    """Record moderators' decisions, which then override the model wherever the file is used.

    MEMES is a manifest in which label 1 blocks a meme and label 0 allows it. With --label it may also be a folder or
    one image. Edited copies of a blocked meme are blocked too. An allowed meme must come unchanged.
    """
    from hcedge.cli import reports
    from hcedge.inference import remembering
    from hcedge.inference.classifier import Classifier
    from hcedge.manifests.sources import list_memes

    listed = list_memes(memes, text, columns)
    with Classifier(bundle, **device, limits=limits, known=known) as classifier:
        outcome = remembering.remember(classifier, listed, label)
        total = len(classifier.require_known())
    click.echo(f"Blocked {outcome.blocked} and allowed {outcome.allowed}. Decisions in the file: {total}.")
    reports.finish(outcome.failures)


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--known", type=options.EXISTING, required=True, metavar="FILE", help=_KNOWN_HELP)
def forget(ids: tuple[str, ...], known: Path) -> None:
    """Remove decisions from a file of known memes. The exit status is 1 if an id was not in it."""
    from hcedge.host.progress import log, printable
    from hcedge.inference.known import forget

    wanted = dict.fromkeys(ids)
    forgotten = set(forget(wanted, known))
    click.echo(f"Forgot {len(forgotten)} of {len(wanted)}.")
    if missing := [name for name in wanted if name not in forgotten]:
        log.warning("No meme was remembered under: %s", printable(", ".join(missing)))
        sys.exit(1)


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.argument("image", type=options.EXISTING)
@click.option("--text", help="The caption. By default, OCR reads it.")
@click.option("--report", type=options.NEW, metavar="FILE.html", help="Also write a page, blurred until clicked.")
@options.overwrite
@options.as_json
@options.decisions
@options.device
@options.limits
def why(
    bundle: Path,
    image: Path,
    text: str | None,
    report: Path | None,
    overwrite: bool,
    as_json: bool,
    decisions: dict[str, Any],
    device: dict[str, Any],
    limits: Limits,
) -> None:
    """Show which words and which regions moved one meme's score, and the nearest known memes."""
    from hcedge.cli import reports
    from hcedge.inference import occlusion
    from hcedge.inference.classifier import Classifier
    from hcedge.reports.reasons import reason_page, reason_sections

    page = options.Page(report, embed=False, overwrite=overwrite)
    with Classifier(bundle, **device, **decisions, limits=limits) as classifier:
        reasons = occlusion.why(classifier, image, text)
    page.write(lambda _: reason_page(reasons), limits)
    if as_json:
        reports.print_json(reasons.to_dict())
    else:
        reports.print_sections(*reason_sections(reasons))


COMMANDS = (remember, forget, why)
