"""Turning a model into a bundle. `export` reads as the pipeline."""

import logging
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from hcedge.bundle.files import INDEX
from hcedge.bundle.parity import Tolerances
from hcedge.bundle.settings import LongCaptions
from hcedge.errors import install_command
from hcedge.evaluation.gate import MIN_INT8_ROWS, TOLERANCES, describe_misses
from hcedge.host.progress import log
from hcedge.host.staging import staged_folder
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import Failure, score_memes
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr import ScriptModel
from hcedge.manifests import Memes, as_manifest
from hcedge_export.bundling.gate import Attempt, Gate
from hcedge_export.bundling.index import write_index
from hcedge_export.bundling.reading import OcrGate
from hcedge_export.bundling.reuse import Reusable
from hcedge_export.bundling.selection import MIN_CALIBRATION_ROWS, Selection, load_sample, select_memes
from hcedge_export.bundling.specs import VariantSpec, choose_specs
from hcedge_export.bundling.thresholds import ThresholdPlan
from hcedge_export.bundling.variants import attempt_all
from hcedge_export.drawing import reference_probes
from hcedge_export.errors import ExportError, GateError
from hcedge_export.model.loading import ModelSource, load_model
from hcedge_export.model.reference import Model
from hcedge_export.model.upstream import Assumptions
from hcedge_export.ocr import OcrExport, find_scripts, ocr_available
from hcedge_export.threads import limited_threads


@dataclass(frozen=True)
class Export:
    bundle: Path
    attempts: list[Attempt]
    problems: list[str]
    """For each variant that was wanted and is not in the bundle: the figures and the way forward."""
    failures: list[Failure]
    """Memes that could not be read."""


def export(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    data: Memes | None = None,
    check: Memes | None = None,
    reuse: str | os.PathLike[str] | None = None,
    threshold: float | str | None = None,
    prevalence: float | None = None,
    targets: Collection[str] = (),
    precisions: Collection[str] = (),
    tolerances: Mapping[str, Tolerances] | None = None,
    merge_tokens: bool = True,
    long_captions: LongCaptions | None = None,
    find_views: bool | None = None,
    ocr: bool | None = None,
    ocr_scripts: Sequence[str | Path] = (),
    openvino: bool | None = None,
    threads: int | None = None,
    assumptions: Assumptions | None = None,
    limits: Limits | None = None,
    overwrite: bool = False,
) -> Export:
    """Write a bundle with every variant that passes the parity gate. Raises `GateError` if none does.

    Args:
        model: A model folder, an upstream checkpoint, or a loaded model.
        output: The bundle folder to write.
        data: Memes for calibrating INT8. They need no labels.
        check: Memes for the gate. By default, rows of `data` that are kept apart.
        reuse: An earlier bundle of the same backbone, whose towers are tried first. It needs `check`.
        threshold: A number, or a target such as "f1", "precision=X", "recall=X", "fpr=X" or "flag_rate=X", for which
            the threshold is chosen on the gate's memes. By default, the model's own.
        prevalence: The share of hateful uploads, which a precision or a flag rate refers to. By default, the model's.
        targets: Only these targets.
        precisions: Only these precisions.
        tolerances: By precision, limits that replace the gate's own.
        merge_tokens: Whether `cpu-int8` may merge patch tokens, in towers that have many.
        find_views: Whether to trim margins and find the picture in a screenshot. By default, as the model says.
        ocr: Whether the bundle gets OCR graphs. By default it does if the `ocr` extra is installed.
        ocr_scripts: Further scripts for OCR to read, by name or as a recogniser's file.
        openvino: Whether `cpu-int8` gets a form for OpenVINO. By default it does if the `openvino` extra is installed.
        threads: CPU threads. By default, as many as the process may use.
        assumptions: The facts about an upstream checkpoint that its tensors' shapes do not show.
    """
    if reuse and check is None:
        raise ExportError("--reuse needs --check, with memes that the earlier bundle was not calibrated on")
    specs = choose_specs(targets, precisions, has_data=data is not None or reuse is not None)
    with_ocr, scripts = _wants_ocr(ocr, ocr_scripts), find_scripts(ocr_scripts)
    with_openvino = _wants_openvino(openvino)
    data, check = (None if memes is None else as_manifest(memes).with_images() for memes in (data, check))
    tolerances = {**TOLERANCES, **(tolerances or {})}
    with (
        limited_threads(threads),
        staged_folder(Path(output), marker=INDEX, overwrite=overwrite) as stage,
        tempfile.TemporaryDirectory(prefix="hcedge-") as scratch,
    ):
        model = load_model(model, assumptions).adjusted(long_captions=long_captions, find_views=find_views)
        reusable = Reusable.read(Path(reuse), model) if reuse else Reusable(stage, {})
        selection = select_memes(data, check, model, model.preprocessor(limits), Path(scratch))
        specs, problems = _drop_unprovable(specs, selection, reusable, insisted="int8" in precisions)
        plan = ThresholdPlan.check(model, selection, threshold, prevalence)
        reference = _open_reference(model, limits, scripts)
        expected = score_memes(reference, selection.check, len(selection.check), keep_features=True)
        model = plan.settle(expected)
        reference.outputs = model.outputs
        images = [meme.image for meme in selection.calibration]
        reader = OcrExport(reference.preprocessor.ocr_scripts, images, threads)
        gate = Gate(
            stage,
            model,
            reference,
            selection,
            sample=load_sample(selection.calibration or selection.check, reference.preprocessor, selection.failures),
            expected=expected,
            probes=reference_probes(reference.backend, model.adjusted(find_views=False).preprocessor()),
            tolerances=tolerances,
            ocr=OcrGate(stage, reader, reference, selection, tolerances) if with_ocr else None,
            openvino=with_openvino,
        )
        attempts = list(attempt_all(gate, specs, reusable, merge_tokens=merge_tokens))
        problems += [_way_forward(attempt) for attempt in attempts if attempt.variant is None]
        if not (variants := [attempt.variant for attempt in attempts if attempt.variant]):
            raise GateError("\n".join(["no variant passed, so no bundle was written.", *problems]))
        write_index(gate, variants)
    return Export(Path(output), attempts, problems, list(dict.fromkeys(selection.failures + expected.failures)))


def _wants_ocr(ocr: bool | None, scripts: Sequence[str | Path]) -> bool:
    if scripts and ocr is False:
        raise ExportError("--ocr-script adds to the bundle's OCR, so it cannot be combined with --no-ocr")
    if ocr is False or ocr_available():
        return ocr is not False
    if ocr or scripts:
        raise ExportError(f"putting OCR in the bundle needs its models: {install_command('ocr')}")
    log.info("The bundle will have no OCR of its own. For that, first %s", install_command("ocr"))
    return False


def openvino_available() -> bool:
    return find_spec("openvino") is not None


def _wants_openvino(openvino: bool | None) -> bool:
    if openvino and not openvino_available():
        raise ExportError(f"the form for OpenVINO is checked on OpenVINO: {install_command('openvino')}")
    return openvino is not False and openvino_available()


def _open_reference(model: Model, limits: Limits | None, added: Sequence[ScriptModel]) -> Predictor:
    """Open the reference, whose reader has the model's own further scripts and those added for this export."""
    reference = model.reference(limits)
    scripts = {script.script.name: script for script in (*reference.preprocessor.ocr_scripts, *added)}
    reference.preprocessor = replace(reference.preprocessor, ocr_scripts=tuple(scripts.values()))
    return reference


def _drop_unprovable(
    specs: list[VariantSpec], selection: Selection, reusable: Reusable, *, insisted: bool
) -> tuple[list[VariantSpec], list[str]]:
    """Leave INT8 out unless there are memes to calibrate it on, and enough others for the gate to judge it."""
    if selection.checked_on == "training memes":
        log.warning("The head was trained on the gate's memes, which flatters INT8. Give other memes with --check")
    kept = [
        spec
        for spec in specs
        if spec.precision != "int8"
        or (len(selection.check) >= MIN_INT8_ROWS and (selection.can_calibrate or spec.name in reusable.variants))
    ]
    if kept == specs:
        return specs, []
    reason = (
        f"INT8 is inconclusive and left out. It needs {MIN_CALIBRATION_ROWS} or more memes for calibration (--data) "
        f"and {MIN_INT8_ROWS} with other images for the gate (more of --data, or --check)"
    )
    if not kept:
        raise GateError(reason)
    if not insisted:
        log.log(logging.INFO if selection.checked_on == "generated probes" else logging.WARNING, reason)
    return kept, [reason] if insisted else []


def _way_forward(attempt: Attempt) -> str:
    report = attempt.report
    if report.parity.status == "inconclusive":
        return (
            f"{report.variant} is left out: only {report.parity.rows} memes could be checked, of {MIN_INT8_ROWS} needed"
        )
    if report.parity.status == "passed":
        cause = describe_misses(report.ocr) if report.ocr else ""
        return f"{report.variant} is left out, because its OCR failed the gate. {cause} Export it with --no-ocr"
    cause = describe_misses(report.parity) or f"it cannot score every meme ({report.failures[0].error})"
    advice = (
        f", even with {len(attempt.float_layers)} layers in float. Use a float variant, calibrate on memes more like "
        "the gate's, or accept the difference with --tolerance"
        if attempt.float_layers
        else ". Use another variant, or accept the difference with --tolerance"
    )
    return f"{report.variant} failed the gate and is left out: {cause}{advice}"
