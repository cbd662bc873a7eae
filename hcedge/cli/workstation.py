"""The commands that need the `export` extra."""

from __future__ import annotations

import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options
from hcedge.cli.measuring import prevalence

if TYPE_CHECKING:
    from hcedge.bundle.parity import Tolerances
    from hcedge.manifests import Columns

_REAL_DATA = """\
With real data, as JSON Lines of {"id", "img", "text", "label"}:
  hcedge train train.jsonl --val dev.jsonl -o model
  hcedge export model -o bundle --data train.jsonl --check dev.jsonl
  hcedge parity bundle test.jsonl --reference model
  hcedge predict bundle meme.png --text "its caption\""""
_FUSIONS = (
    "What the MLP reads: the two vectors' elementwise product (align), their outer product (cross), that without its "
    "diagonal (cross_nd), both vectors (concat), both weighted by attention (cmaf), or align and concat together."
)


@click.command()
@click.argument("folder", metavar="[DIR]", type=options.NEW, default="hcedge-demo")
@click.option("--backbone", default="ViT-B-32", show_default=True, help="An open_clip name or folder.")
@options.overwrite
def demo(folder: Path, backbone: str, overwrite: bool) -> None:
    """Train, export, check and run a harmless model on drawn shapes. Needs no data."""
    from hcedge.cli import reports
    from hcedge.reports import tables
    from hcedge_export.demo import NOT_A_DETECTOR, run_demo

    result = run_demo(folder, backbone, overwrite=overwrite)
    slowest = max(result.milliseconds.values())
    speed = [(name, f"{ms:.1f} ms", f"{slowest / ms:.1f}x") for name, ms in result.milliseconds.items()]
    predictions = [
        (
            Path(str(meme.image)).name,
            str(meme.caption or p.text).replace("\n", " "),
            str(meme.label),
            f"{p.score:.3f}",
            str(p.label),
        )
        for meme, p in result.predictions
    ]
    again = shlex.join(["hcedge", "predict", str(folder / "bundle"), str(folder / "data" / "img" / predictions[0][0])])
    how = "Uploads with their captions" if result.predictions[0][0].caption else "Uploads with no caption, read by OCR"
    reports.print_sections(
        NOT_A_DETECTOR,
        "Parity with the PyTorch reference",
        tables.variant_rows(attempt.variant for attempt in result.export.attempts if attempt.variant),
        *result.export.problems,
        "Accuracy on new samples, where neither the shape nor the caption alone tells the label",
        tables.metric_rows(result.evaluation),
        [("file to score", "median", "speed"), *speed],
        f"{how}, at {result.prediction_milliseconds:.0f} ms from file to score",
        [("image", "caption", "wrong colour", "score", "flagged"), *predictions],
        f"Run it again:\n  {again}",
        _REAL_DATA,
    )
    reports.finish([], passed=not result.export.problems)


@click.command()
@click.argument("memes", metavar="TRAIN...", type=options.EXISTING, nargs=-1, required=True)
@click.option("-o", "--output", type=options.NEW, required=True, help="The model folder to write.")
@click.option("--val", type=options.EXISTING, help="Memes for calibrating scores. By default, a fifth of TRAIN.")
@click.option("--backbone", default="ViT-L-14", show_default=True, help="An open_clip name or folder.")
@click.option("--pretrained", help="An open_clip tag or a weights file. By default openai, or webli for SigLIP.")
@click.option("--fusion", type=click.Choice(options.FUSIONS), default="align", show_default=True, help=_FUSIONS)
@click.option("--dim", type=options.COUNT, help="The head's width. By default 1024, and 32 for the cross fusions.")
@click.option("--projection-layers", type=options.COUNT, default=1, show_default=True)
@click.option("--layers", type=click.IntRange(min=0), default=1, show_default=True, help="Pre-output layers.")
@click.option(
    "--recipe", type=click.Choice(["default", "paper"]), default="default", help="paper is the published one."
)
@options.threshold
@prevalence
@click.option("--keep-split", type=options.EXISTING, metavar="MODEL", help="Keep memes on their side of its split.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
@click.option("--cache", type=options.NEW, help="The folder for features. By default, in your cache folder.")
@click.option("--weight-column", metavar="NAME", help="The column of row weights. By default, weight if there is one.")
@options.ocr_scripts
@options.find_views
@options.threads
@options.long_captions
@options.overwrite
@options.columns
@options.limits
def train(memes: tuple[Path, ...], output: Path, val: Path | None, columns: Columns, **settings: Any) -> None:
    """Fit a head on frozen CLIP features, and write a model folder."""
    import hcedge_export
    from hcedge.cli import reports
    from hcedge.manifests import Manifest
    from hcedge.reports.tables import evaluation_sections

    manifests = [Manifest(path, columns) for path in memes]
    result = hcedge_export.train(manifests, output, val=Manifest(val, columns) if val else None, **settings)
    wrote = f"Wrote {output}, trained on {result.rows} memes."
    reports.print_sections(*evaluation_sections(result.validation, "validation memes"), wrote)
    reports.finish(result.failures, passed=result.missed_target is None)


@click.command()
@click.argument("model", type=options.EXISTING)
@click.option("-o", "--output", type=options.NEW, required=True, help="The bundle folder to write.")
@click.option("--data", type=options.EXISTING, help="Memes for calibrating INT8. They need no labels.")
@click.option("--check", type=options.EXISTING, help="Memes for the gate. By default, rows of --data kept apart.")
@click.option(
    "--reuse", type=options.BUNDLE, metavar="BUNDLE", help="After retraining: try this bundle's towers first."
)
@options.threshold
@prevalence
@click.option("--target", "targets", type=click.Choice(["cpu", "nvidia"]), multiple=True, help="Only this target.")
@click.option(
    "--precision", "precisions", type=click.Choice(["fp32", "fp16", "int8"]), multiple=True, help="Only this one."
)
@click.option("--tolerance", multiple=True, metavar="NAME=X", help="Change a limit, as in int8.mean_difference=0.02.")
@click.option("--merge-tokens/--no-merge-tokens", default=True, help="Let cpu-int8 merge patch tokens, as by default.")
@click.option("--ocr/--no-ocr", default=None, help="Put OCR in the bundle. It is on if the ocr extra is installed.")
@options.ocr_scripts
@click.option("--openvino/--no-openvino", default=None, help="Add a form for OpenVINO, as is done if it is installed.")
@options.find_views
@options.threads
@click.option("--engines", is_flag=True, help="Then build TensorRT engines for this machine, as `hcedge build` does.")
@options.engine_options
@options.long_captions
@options.overwrite
@options.columns
@options.limits
@options.listed_checkpoint
def export(
    model: Path, output: Path, tolerance: tuple[str, ...], columns: Columns, checkpoint: dict[str, Any], **settings: Any
) -> None:
    """Turn a model folder or an upstream checkpoint into a bundle.

    Only variants that pass the parity gate are written.
    """
    import hcedge_export
    from hcedge.backends.building import build
    from hcedge.backends.trt.library import load_library
    from hcedge.bundle.index import Bundle
    from hcedge.cli import reports
    from hcedge.manifests import Manifest

    settings |= {role: Manifest(settings[role], columns) for role in ("data", "check") if settings[role]}
    engines, engine_options = settings.pop("engines"), settings.pop("engine_options")
    if engines:
        load_library()  # so that its absence shows before the long work
    assumptions = hcedge_export.Assumptions(**checkpoint)
    result = hcedge_export.export(model, output, tolerances=_tolerances(tolerance), assumptions=assumptions, **settings)
    reports.print_bundle(Bundle.read(output))
    click.echo()
    reports.print_sections(*result.problems, f"Wrote {output}.")
    if engines:
        click.echo()
        reports.print_engines(build(output, options=engine_options))
    reports.finish(result.failures, passed=not result.problems)


def _tolerances(assignments: tuple[str, ...]) -> dict[str, Tolerances]:
    import msgspec

    from hcedge.bundle.parity import Tolerances
    from hcedge.evaluation.gate import TOLERANCES

    tolerances = dict(TOLERANCES)
    names = [f"{precision}.{field}" for precision in TOLERANCES for field in Tolerances.__struct_fields__]
    for name, limit in options.named_numbers("--tolerance", assignments, names).items():
        if not 0 <= limit <= 1:
            raise click.BadParameter(f"{name} is a fraction from 0 to 1", param_hint="--tolerance")
        precision, field = name.split(".")
        tolerances[precision] = msgspec.structs.replace(tolerances[precision], **{field: limit})
    return tolerances


@click.command()
@click.argument("model", type=options.EXISTING)
@click.argument("memes", type=options.EXISTING)
@click.option("--clusters", type=options.COUNT, default=15, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@click.option("--cache", type=options.NEW, help="The folder for features. By default, in your cache folder.")
@options.as_json
@options.page
@options.columns
@options.limits
@options.checkpoint
def explain(
    model: Path,
    memes: Path,
    as_json: bool,
    page: options.Page,
    columns: Columns,
    checkpoint: dict[str, Any],
    **settings: Any,
) -> None:
    """Group hateful memes by the image-text interactions that trigger the model.

    With --report and --embed-memes, each cluster is shown as a contact sheet.
    """
    import hcedge_export
    from hcedge.cli import reports
    from hcedge.manifests import Manifest
    from hcedge_export.explaining import explanation_page

    assumptions = hcedge_export.Assumptions(**checkpoint)
    result = hcedge_export.explain(model, Manifest(memes, columns), assumptions=assumptions, **settings)
    clusters = [[meme.id for meme in cluster] for cluster in result.clusters]
    rows = [(str(number), str(len(ids)), ", ".join(map(str, ids[:4]))) for number, ids in enumerate(clusters, 1)]
    report = {"model": result.model, "clusters": clusters, "failures": result.failures}
    reports.show(report, [result.summary, [("cluster", "memes", "the most typical"), *rows]], as_json=as_json)
    page.write(partial(explanation_page, result), settings["limits"])
    reports.finish(result.failures)


COMMANDS = (demo, train, export, explain)
