"""Choosing the memes that calibrate and the memes that the gate checks. No image is in both."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hcedge.arrays import Flags
from hcedge.bundle.index import CheckedOn
from hcedge.errors import InputError, ManifestError
from hcedge.evaluation.gate import MIN_INT8_ROWS
from hcedge.evaluation.parity import truth_if_any
from hcedge.host.progress import progress
from hcedge.inference.score_table import Failure
from hcedge.inputs import images
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Manifest, Meme
from hcedge_export.drawing import write_probes
from hcedge_export.model.reference import Model
from hcedge_export.towers.forward import Sample

MIN_CALIBRATION_ROWS = 16

_CALIBRATION_ROWS = 256
_CHECK_ROWS = 300
_CANDIDATE_ROWS = 5000
_PROBES = 32


@dataclass(frozen=True)
class Selection:
    calibration: list[Meme]
    check: list[Meme]
    truth: Flags | None
    checked_on: CheckedOn
    failures: list[Failure]

    @property
    def can_calibrate(self) -> bool:
        return len(self.calibration) >= MIN_CALIBRATION_ROWS


@dataclass(frozen=True)
class _Row:
    meme: Meme
    image_hash: str
    truth: Flags | None


def select_memes(
    data: Manifest | None, check: Manifest | None, model: Model, preprocessor: Preprocessor, scratch: Path
) -> Selection:
    if data is None and check is None:
        return Selection([], write_probes(scratch, _PROBES), None, "generated probes", [])
    failures: list[Failure] = []
    trained_on = model.trained_on
    candidates = [] if data is None else _read(data, _CANDIDATE_ROWS, model, preprocessor, failures)
    checked = (
        _keep_apart(candidates, trained_on)
        if check is None
        else _read(check, len(check), model, preprocessor, failures)
    )
    taken = {row.image_hash for row in checked}
    seen = sum(row.image_hash in trained_on for row in checked)
    return Selection(
        [row.meme for row in candidates if row.image_hash not in taken][:_CALIBRATION_ROWS],
        [row.meme for row in checked],
        None if checked[0].truth is None else np.array([row.truth for row in checked]),
        "training memes" if seen > len(checked) / 2 else "memes",
        failures,
    )


def load_sample(memes: Sequence[Meme], preprocessor: Preprocessor, failures: list[Failure]) -> Sample:
    """Prepare each meme's first view. Memes that cannot be decoded are added to `failures`."""
    pixels, windows = [], []
    for meme in progress(memes[:_CALIBRATION_ROWS], "Decoding"):
        try:
            picture, window = preprocessor.prepare(meme.image, meme.caption).first_view
        except InputError as error:
            failures.append(Failure(meme.id, str(error)))
        else:
            pixels.append(picture)
            windows.append(window)
    if not pixels:
        raise ManifestError(f"no meme for calibration could be decoded. The last: {failures[-1].error}")
    return Sample(np.stack(pixels), windows)


def _read(
    manifest: Manifest, most: int, model: Model, preprocessor: Preprocessor, failures: list[Failure]
) -> list[_Row]:
    """Read up to `most` rows in a seeded random order, because manifests are often sorted by label or source."""
    truth = truth_if_any(manifest, model.outputs)
    order = np.random.default_rng(0).permutation(len(manifest))[:most].tolist()
    wanted = set(order)
    memes = {index: meme for index, meme in enumerate(manifest) if index in wanted}
    rows = []
    for index in progress(order, "Reading"):
        meme = memes[index]
        try:
            content = images.content_hash(meme.image, preprocessor.limits)
        except InputError as error:
            failures.append(Failure(meme.id, str(error)))
        else:
            rows.append(_Row(meme, content, None if truth is None else truth[index]))
    if not rows:
        raise ManifestError(f"no meme in {manifest.path} could be read. The last: {failures[-1].error}")
    return rows


def _keep_apart(rows: Sequence[_Row], trained_on: frozenset[str]) -> list[_Row]:
    """Choose the gate's rows. Those that the head was not trained on come first, as their scores are less saturated."""
    if len(rows) < MIN_INT8_ROWS + MIN_CALIBRATION_ROWS:
        return list(rows)
    count = min(max(len(rows) // 2, MIN_INT8_ROWS), _CHECK_ROWS)
    unseen = sum(row.image_hash not in trained_on for row in rows)
    # Sorting by hash keeps the rows of one image together, so that few are lost to calibration.
    ordered = sorted(rows, key=lambda row: (row.image_hash in trained_on, row.image_hash[::-1]))
    return ordered[: min(count, unseen) if unseen >= MIN_INT8_ROWS + MIN_CALIBRATION_ROWS else count]
