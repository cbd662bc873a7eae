"""The moderators' commands: `remember`, `forget`, `known` and `why`. None of them needs torch."""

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
_moderator = click.option("--moderator", metavar="NAME", help="Who decided, for the history.")
_reason = click.option("--reason", metavar="TEXT", help="Why, for the history.")
_named_file = click.option("--known", type=options.EXISTING, metavar="FILE", help="Another way to name FILE.")


@click.command()
@click.argument("bundle", type=options.BUNDLE)
@click.argument("memes", type=options.EXISTING)
@click.option(
    "--known", type=options.NEW, required=True, metavar="FILE", help=f"{_KNOWN_HELP} It is created if missing."
)
@click.option(
    "--label", type=click.IntRange(0, 1), help="1 blocks all of MEMES and 0 allows them, whatever their labels."
)
@click.option("--text", help="The caption. MEMES is then one image.")
@_moderator
@_reason
@options.device
@options.columns
@options.limits
def remember(
    bundle: Path,
    memes: Path,
    known: Path,
    label: int | None,
    text: str | None,
    moderator: str | None,
    reason: str | None,
    device: dict[str, Any],
    columns: Columns,
    limits: Limits,
) -> None:
    """Record moderators' decisions, which then override the model wherever the file is used.

    MEMES is a manifest in which label 1 blocks a meme and label 0 allows it. With --label it may also be a folder or
    one image. Edited copies of a blocked meme are blocked too. An allowed meme must come unchanged. A
    manifest may have the columns `moderator` and `reason`.
    """
    from hcedge.cli import reports
    from hcedge.inference import remembering
    from hcedge.inference.classifier import Classifier
    from hcedge.manifests.sources import list_memes

    listed = list_memes(memes, text, columns)
    with Classifier(bundle, **device, limits=limits, known=known) as classifier:
        outcome = remembering.remember(classifier, listed, label, moderator=moderator, reason=reason)
        total = len(classifier.require_known())
    click.echo(f"Blocked {outcome.blocked} and allowed {outcome.allowed}. Decisions in the file: {total}.")
    reports.finish(outcome.failures)


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--known", type=options.EXISTING, required=True, metavar="FILE", help=_KNOWN_HELP)
@_moderator
@_reason
def forget(ids: tuple[str, ...], known: Path, moderator: str | None, reason: str | None) -> None:
    """Take back decisions, and erase what was kept of their memes. The exit status is 1 if an id was not there."""
    from hcedge.host.progress import log, printable
    from hcedge.inference.known import forget

    wanted = dict.fromkeys(ids)
    forgotten = set(forget(wanted, known, moderator=moderator, reason=reason))
    click.echo(f"Forgot {len(forgotten)} of {len(wanted)}.")
    if missing := [name for name in wanted if name not in forgotten]:
        log.warning("No meme was remembered under: %s", printable(", ".join(missing)))
        sys.exit(1)


@click.group("known")
def known_commands() -> None:
    """List, export and import known memes."""


@known_commands.command("list")
@click.argument("file", type=options.EXISTING, required=False)
@_named_file
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, with the captions and PDQ hashes too.")
def list_known(file: Path | None, known: Path | None, as_json: bool) -> None:
    """Show the history of FILE, and the digest that replicas share if they agree."""
    import json
    from dataclasses import asdict

    from hcedge.cli import reports
    from hcedge.inference.known.exchange import history, summary

    path = _one_file(file, known)
    if as_json:
        for event in history(path):
            click.echo(json.dumps(asdict(event)))
        return
    rows = [["line", "time", "action", "id", "ended by", "moderator", "reason", "source", "file hash"]]
    for event in history(path):
        cells = (event.ended_by, event.moderator, event.reason, event.source, event.file_hash)
        rows.append([str(event.number), event.time, event.action, event.id, *(str(cell or "") for cell in cells)])
    reports.print_sections(rows, "Decisions in force: {}. Digest: {}".format(*summary(path)))


@known_commands.command("export")
@click.argument("file", type=options.EXISTING, required=False)
@_named_file
@click.option("-o", "--output", type=options.NEW, help="Write to this file, and not to standard output.")
@click.option("--pdq", is_flag=True, help="Write only the blocked memes' PDQ hashes, for a partner.")
@options.overwrite
def export(file: Path | None, known: Path | None, output: Path | None, pdq: bool, overwrite: bool) -> None:
    """Write all of FILE as JSON Lines, from which `import` fills a replica."""
    from hcedge.inference.known import export_known

    export_known(_one_file(file, known), output or sys.stdout.buffer, only_pdq=pdq, overwrite=overwrite)


@known_commands.command("import")
@click.argument("file", type=options.EXISTING)
@click.option("--known", type=options.NEW, required=True, help=f"{_KNOWN_HELP} It is created if missing.")
@click.option("--bundle", type=options.BUNDLE, help="Move the export to this bundle's backbone.")
@click.option("--images", type=options.EXISTING, metavar="FOLDER", help="With --bundle, where the memes' files are.")
@_moderator
@_reason
@options.device
@options.limits
def import_(
    file: Path,
    known: Path,
    bundle: Path | None,
    images: Path | None,
    device: dict[str, Any],
    limits: Limits,
    **notes: str | None,
) -> None:
    """Add FILE to the known memes. It is an export, or a partner's list with one PDQ hash on each line."""
    from hcedge.cli import reports
    from hcedge.inference.classifier import Classifier
    from hcedge.inference.known import import_known
    from hcedge.inference.remembering import move_known

    if bundle is None and images is None:
        click.echo(f"Added {import_known(file, known, **notes)} lines to the history.")
        return
    if bundle is None or images is None:
        raise click.UsageError("--bundle and --images go together.")
    with Classifier(bundle, **device, limits=limits) as classifier:
        outcome = move_known(classifier, file, images, known)
    click.echo(f"Blocked {outcome.blocked} and allowed {outcome.allowed}.")
    reports.finish(outcome.failures)


def _one_file(file: Path | None, known: Path | None) -> Path:
    named = [path for path in (file, known) if path]
    if len(named) != 1:
        raise click.UsageError("Name one file of known memes.")
    return named[0]


@click.command()
@click.argument("bundle", type=options.BUNDLE)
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


COMMANDS = (remember, forget, known_commands, why)
