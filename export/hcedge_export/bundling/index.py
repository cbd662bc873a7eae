"""Finishing a bundle: the files that all variants share, `bundle.json` and the model card."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hcedge.bundle.baseline import Baseline, measure_baseline
from hcedge.bundle.documents import write_document
from hcedge.bundle.files import INDEX, File
from hcedge.bundle.index import FORMAT_VERSION, Bundle, Origin, Variant
from hcedge.bundle.settings import main_outputs
from hcedge.evaluation.figures import LabelledScores
from hcedge.version import __version__
from hcedge_export.bundling.card import model_card
from hcedge_export.bundling.gate import Gate
from hcedge_export.bundling.port_checks import write_checks
from hcedge_export.bundling.port_tokenizer import port_tokenizer


def write_index(gate: Gate, variants: Sequence[Variant]) -> None:
    folder, model, shape = gate.folder, gate.model, gate.model.head.shape
    tokenizer, overrides = folder / "tokenizer.json", folder / "tokenizer-overrides.json"
    for path, data in zip(
        (tokenizer, overrides), port_tokenizer(model.backbone.tokenizer, model.preprocessing), strict=True
    ):
        path.write_bytes(data)
    checks = write_checks(folder / "checks", model, gate.reference.backend)
    arrays = {**gate.probes, **(gate.ocr.probe_arrays if gate.ocr else {})}
    np.savez_compressed(probes := folder / "probes.npz", **arrays)  # type: ignore[arg-type]
    origin = Origin(
        backbone=str(model.backbone.spec),
        fusion=shape.fusion,
        fingerprint=model.fingerprint,
        towers_fingerprint=model.backbone.fingerprint,
        image_width=shape.image_projection[0],
        text_width=shape.text_projection[0],
        notes=model.notes,
        trained_on=model.short_hashes,
    )
    index = Bundle(
        format_version=FORMAT_VERSION,
        hcedge_version=__version__,
        model=origin,
        preprocessing=model.preprocessing,
        outputs=model.outputs,
        tokenizer=File.describe(folder, tokenizer),
        probes=File.describe(folder, probes),
        variants=tuple(variants),
        baseline=_baseline(gate),
        ocr=gate.ocr.export.settings if gate.ocr else None,
        ocr_files=tuple(File.describe(folder, path) for path in (gate.ocr.files if gate.ocr else ())),
        tokenizer_overrides=File.describe(folder, overrides),
        checks=tuple(File.describe(folder, path) for path in checks),
    )
    _remove_unlisted(folder, index)
    write_document(folder / INDEX, index)
    (folder / "README.md").write_text(model_card(index, _labelled(gate)), encoding="utf-8")


def _remove_unlisted(folder: Path, index: Bundle) -> None:
    """Delete the graphs that were written for an attempt and that no variant uses."""
    listed = {folder / file.path for file in index.files}
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_file() and path not in listed:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _labelled(gate: Gate) -> LabelledScores | None:
    table, truth, outputs = gate.expected, gate.selection.truth, main_outputs(gate.model.outputs)
    if truth is None:
        return None
    return LabelledScores.of(outputs, truth[table.scored], table.scores[table.scored, : len(outputs)])


def _baseline(gate: Gate) -> Baseline | None:
    """Summarise the gate's memes as the reference saw them. Generated probes say nothing about real traffic."""
    if gate.selection.checked_on == "generated probes":
        return None
    table, thresholds = gate.expected, [output.threshold for output in main_outputs(gate.model.outputs)]
    flagged = np.any(table.scores[table.scored, : len(thresholds)] >= thresholds, axis=1)
    return measure_baseline(table.features["image"][table.scored], table.features["text"][table.scored], flagged)
