"""Printing reports."""

import json
import sys
from collections.abc import Sequence

import click
import msgspec

from hcedge.backends.building import BuiltEngine
from hcedge.bundle.index import Bundle, Variant, describe_ocr
from hcedge.bundle.parity import Parity
from hcedge.host.progress import log, printable
from hcedge.inference.score_table import Failure
from hcedge.reports import tables

_FAILURES_SHOWN = 10


def print_json(report: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(report), indent=2))


def print_sections(*sections: tables.Section) -> None:
    click.echo("\n\n".join(section if isinstance(section, str) else tables.aligned(section) for section in sections))


def show(report: object, sections: Sequence[tables.Section], *, as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        print_sections(*sections)


def print_bundle(bundle: Bundle) -> None:
    share = bundle.outputs[0].prevalence
    traffic = f", for traffic that is {tables.share(share)} hateful" if share else ""
    lines = [
        f"Hate-CLIPper with {bundle.model.fusion} fusion on {bundle.model.backbone}",
        *bundle.model.notes,
        f"Long captions: {bundle.preprocessing.long_captions}",
        f"Search for pictures inside an image: {'on' if bundle.preprocessing.find_views else 'off'}",
        describe_ocr(bundle),
        *(_describe_reading(variant) for variant in bundle.variants if variant.ocr_precision),
        *(_describe_openvino(v.name, v.openvino_parity) for v in bundle.variants if v.openvino_parity),
        f"Outputs: {', '.join(output.name for output in bundle.outputs)}",
        f"Threshold: {bundle.outputs[0].threshold:g}{traffic}",
        *(f"In float in {v.name}: {', '.join(v.float_layers)}" for v in bundle.variants if v.float_layers),
        *(f"Tokens left in {v.name}, by block: {v.kept_tokens}" for v in bundle.variants if v.kept_tokens),
        *(f"In FP32 in {v.name}: {', '.join(v.fp32_layers)}" for v in bundle.variants if v.fp32_layers),
    ]
    print_sections("\n".join(map(printable, lines)), tables.variant_rows(bundle.variants))


def _describe_openvino(variant: str, parity: Parity) -> str:
    difference = parity.measures["mean_difference"].value
    return f"{variant} also runs on OpenVINO, with a mean score difference of {difference:.2g}"


def _describe_reading(variant: Variant) -> str:
    if variant.ocr_parity is None:
        return f"OCR in {variant.name}: {variant.ocr_precision}, checked on generated probes"
    words, difference = (variant.ocr_parity.measures[name].value for name in ("same_words", "mean_difference"))
    return (
        f"OCR in {variant.name}: {variant.ocr_precision}, with {words:.1%} the same words and a mean score difference "
        f"of {difference:.2g} on {variant.ocr_parity.rows} memes"
    )


def print_engines(engines: Sequence[BuiltEngine]) -> None:
    rows = [("variant", "size", "state", "engine")]
    for engine in engines:
        state = "verified" if engine.verified else "unverified until first use"
        rows.append((engine.variant, f"{engine.path.stat().st_size / 1e6:.0f} MB", state, str(engine.path)))
    print_sections(rows)


def finish(failures: Sequence[Failure], *problems: str, passed: bool = True, status: int = 1) -> None:
    """Name the memes that failed and any other problems. Exit with `status` if memes failed or `passed` is false."""
    for failure in failures[:_FAILURES_SHOWN]:
        log.warning("%s: %s", printable(failure.id), printable(failure.error))
    if failures:
        log.warning("%d of the memes failed and were left out", len(failures))
    for problem in problems:
        log.warning("%s", problem)
    if failures or not passed:
        sys.exit(status)
