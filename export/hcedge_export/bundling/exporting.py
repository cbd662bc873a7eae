"""From a model to a bundle."""

import logging
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hcedge
from hcedge.bundle.baseline import Baseline, measure_baseline
from hcedge.bundle.documents import write_document
from hcedge.bundle.files import INDEX, File
from hcedge.bundle.index import FORMAT_VERSION, Bundle, Origin
from hcedge.bundle.parity import Tolerances
from hcedge.bundle.settings import LongCaptions, main_outputs
from hcedge.errors import ManifestError
from hcedge.evaluation.gate import MIN_INT8_ROWS, TOLERANCES, describe_misses
from hcedge.evaluation.thresholds import OperatingPoint
from hcedge.host.progress import log
from hcedge.host.staging import staged_folder
from hcedge.inference.score_table import Failure, ScoreTable, score_memes
from hcedge.inputs.limits import Limits
from hcedge.manifests import Memes, as_manifest
from hcedge_export.bundling.card import model_card
from hcedge_export.bundling.reuse import Reusable
from hcedge_export.bundling.selection import MIN_CALIBRATION_ROWS, Selection, load_sample, select_memes
from hcedge_export.bundling.specs import VariantSpec, choose_specs
from hcedge_export.bundling.variants import SHARED_HEAD, Attempt, Gate
from hcedge_export.drawing import reference_probes
from hcedge_export.errors import ExportError, GateError
from hcedge_export.graphs.builder import weights_path
from hcedge_export.model.loading import ModelSource, load_model
from hcedge_export.model.reference import Model, best_device
from hcedge_export.model.upstream import Assumptions
from hcedge_export.quantize.calibration import quantize_tower
from hcedge_export.towers.description import describe_towers

_NEXT_TO_NONE = 0.02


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
    targets: Collection[str] = (),
    precisions: Collection[str] = (),
    tolerances: Mapping[str, Tolerances] | None = None,
    merge_tokens: bool = True,
    long_captions: LongCaptions | None = None,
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
        threshold: A number, or "f1", "precision=X" or "fpr=X" to choose it on the gate's memes, which then need
            labels. By default, the model's own.
        targets: Only these targets.
        precisions: Only these precisions.
        tolerances: By precision, limits that replace the gate's own.
        merge_tokens: Whether `cpu-int8` may merge patch tokens, in towers that have many.
        assumptions: What an upstream checkpoint's shapes cannot settle.
    """
    if reuse and check is None:
        raise ExportError("--reuse needs --check, with memes that the earlier bundle was not calibrated on")
    specs = choose_specs(targets, precisions, has_data=data is not None or reuse is not None)
    point = None if threshold is None else OperatingPoint.parse(threshold)
    data, check = (None if memes is None else as_manifest(memes) for memes in (data, check))
    with (
        staged_folder(Path(output), marker=INDEX, overwrite=overwrite) as stage,
        tempfile.TemporaryDirectory(prefix="hcedge-") as scratch,
    ):
        model = load_model(model, assumptions).adjusted(long_captions=long_captions)
        preprocessor = model.preprocessor(limits)
        reusable = Reusable.read(Path(reuse), model) if reuse else Reusable(stage, {})
        selection = select_memes(data, check, model, preprocessor, Path(scratch))
        specs, problems = _drop_unprovable(specs, selection, reusable, insisted="int8" in precisions)
        _check_labels(point, selection)
        reference = model.reference(limits)
        expected = score_memes(reference, selection.check, len(selection.check), keep_features=True)
        model = _settle_threshold(model, selection, expected, point)
        gate = Gate(
            stage,
            model,
            preprocessor,
            selection=selection,
            sample=load_sample(selection.calibration or selection.check, preprocessor, selection.failures),
            expected=expected,
            probes=reference_probes(reference.backend, model.preprocessor()),
            tolerances={**TOLERANCES, **(tolerances or {})},
            merge_tokens=merge_tokens,
        )
        attempts = list(_attempt_all(gate, specs, reusable))
        problems += [_way_forward(attempt) for attempt in attempts if attempt.variant is None]
        _write_index(gate, attempts, problems)
    return Export(Path(output), attempts, problems, list(dict.fromkeys(selection.failures + expected.failures)))


def _drop_unprovable(
    specs: list[VariantSpec], selection: Selection, reusable: Reusable, *, insisted: bool
) -> tuple[list[VariantSpec], list[str]]:
    """INT8 needs memes to calibrate on, and enough others for the gate to say anything."""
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


def _check_labels(point: OperatingPoint | None, selection: Selection) -> None:
    if point and point.kind != "fixed" and selection.truth is None:
        raise ExportError(f"a threshold by {point.kind} is chosen on labelled memes: give them with --check")


def _settle_threshold(model: Model, selection: Selection, expected: ScoreTable, point: OperatingPoint | None) -> Model:
    """A head picked by AUROC alone can rank well and yet flag nothing, and its variants would all agree with it."""
    if not expected.scored.any():
        raise ManifestError(f"no meme for the gate could be scored. The first: {expected.errors[0]}")
    scores = expected.scores[expected.scored, : len(main_outputs(model.outputs))]
    truth = np.zeros((0, 1), bool) if selection.truth is None else selection.truth[expected.scored]
    threshold = point.choose(truth, scores) if point else model.outputs[0].threshold
    flagged = scores >= threshold
    rate = np.any(flagged, axis=1).mean()
    summary = f"at threshold {threshold:g} the model flags {rate:.1%} of {len(scores)} {selection.checked_on}"
    log.info("Flag rate: %s", summary)
    if point:
        return model.adjusted(threshold)
    if flagged.sum() < _NEXT_TO_NONE * truth.sum() or np.sum(~flagged) < _NEXT_TO_NONE * np.sum(~truth):
        raise ExportError(
            f"{summary}, though {np.any(truth, axis=1).mean():.1%} are labelled hateful. Its scores run from "
            f"{scores.min():.4g} to {scores.max():.4g}. Give a --threshold: a number, f1, precision=X or fpr=X"
        )
    return model


def _attempt_all(gate: Gate, specs: Sequence[VariantSpec], reusable: Reusable) -> Iterator[Attempt]:
    towers, int8 = describe_towers(gate.model.backbone), []
    for spec in specs:
        if (earlier := reusable.variants.get(spec.name)) and (gate.merge_tokens or not earlier.kept_tokens):
            attempt = gate.attempt_reuse(spec, towers, reusable.folder, earlier)
            if attempt.variant or (spec.precision == "int8" and not gate.selection.can_calibrate):
                yield attempt
                continue
            log.info("%s missed the gate with the earlier towers, and is written afresh", spec.name)
        if spec.precision == "int8":
            int8.append(spec)
        else:
            yield gate.attempt(spec, towers)
    if int8:  # one calibration serves every target
        bounds = [spec.largest_code for spec in int8]
        quantized = [quantize_tower(tower, gate.sample, bounds, best_device()) for tower in towers]
        for spec, *pair in zip(int8, *quantized, strict=True):
            yield gate.attempt_int8(spec, pair)


def _way_forward(attempt: Attempt) -> str:
    report = attempt.report
    if report.parity.status == "inconclusive":
        return (
            f"{report.variant} is left out: only {report.parity.rows} memes could be checked, of {MIN_INT8_ROWS} needed"
        )
    cause = describe_misses(report.parity) or f"it cannot score every meme ({report.failures[0].error})"
    advice = (
        f", even with {len(attempt.float_layers)} layers in float. Use a float variant, calibrate on memes more like "
        "the gate's, or accept the difference with --tolerance"
        if attempt.float_layers
        else ". Use another variant, or accept the difference with --tolerance"
    )
    return f"{report.variant} failed the gate and is left out: {cause}{advice}"


def _write_index(gate: Gate, attempts: Sequence[Attempt], problems: Sequence[str]) -> None:
    folder, model, shape = gate.folder, gate.model, gate.model.head.shape
    variants = tuple(attempt.variant for attempt in attempts if attempt.variant)
    if not variants:
        raise GateError("\n".join(["no variant passed, so no bundle was written.", *problems]))
    if all(variant.graphs["head"].onnx.path != SHARED_HEAD for variant in variants):
        (folder / SHARED_HEAD).unlink(missing_ok=True)
        weights_path(folder / SHARED_HEAD).unlink(missing_ok=True)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(model.backbone.tokenizer.to_str(), encoding="utf-8")
    np.savez_compressed(probes := folder / "probes.npz", **gate.probes)  # type: ignore[arg-type]
    index = Bundle(
        FORMAT_VERSION,
        hcedge.__version__,
        Origin(
            str(model.backbone.spec),
            shape.fusion,
            model.fingerprint,
            model.backbone.fingerprint,
            shape.image_projection[0],
            shape.text_projection[0],
            model.notes,
        ),
        model.preprocessing,
        model.outputs,
        File.describe(folder, tokenizer),
        File.describe(folder, probes),
        variants,
        _baseline(gate),
    )
    write_document(folder / INDEX, index)
    (folder / "README.md").write_text(model_card(index), encoding="utf-8")


def _baseline(gate: Gate) -> Baseline | None:
    """Summarise the gate's memes as the reference saw them. Generated probes say nothing about real traffic."""
    if gate.selection.checked_on == "generated probes":
        return None
    table, thresholds = gate.expected, [output.threshold for output in main_outputs(gate.model.outputs)]
    flagged = np.any(table.scores[table.scored, : len(thresholds)] >= thresholds, axis=1)
    return measure_baseline(table.features["image"][table.scored], table.features["text"][table.scored], flagged)
