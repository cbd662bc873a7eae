"""The labels and weights of training memes, and how a later manifest corrects an earlier one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Floats, Integers
from hcedge.bundle.settings import Output, main_outputs
from hcedge.errors import ManifestError
from hcedge.manifests import Manifest, Meme
from hcedge.manifests.targets import full_truth
from hcedge_export.features.extraction import Content

_WEIGHT_COLUMN = "weight"
_MAX_WEIGHT = 1e6
_MIN_MEMES_PER_CLASS = 2


@dataclass(frozen=True)
class Labelled:
    """The rows of one or more manifests, in order."""

    memes: list[Meme]
    truth: Floats  # [memes, outputs], with NaN where a label is not known
    weights: Floats  # [memes]
    manifest_numbers: Integers  # [memes]

    def take(self, rows: Sequence[int]) -> "Labelled":
        index = np.array(rows, int)
        memes = [self.memes[row] for row in rows]
        return Labelled(memes, self.truth[index], self.weights[index], self.manifest_numbers[index])


@dataclass(frozen=True)
class Corrections:
    labelled: Labelled
    """Every row, with the label and the weight that the last manifest to list its meme gave."""
    kept: list[int]
    """The rows that remain. The others only relabelled an earlier row, or have a weight of 0."""
    repeated: int
    """How many memes are listed in more than one manifest."""
    changed: int
    """How many of those got another label."""


def read_labelled(
    role: str, manifests: Sequence[Manifest], outputs: Sequence[Output], weight_column: str | None = None
) -> Labelled:
    """Read labels and weights without opening any image, so that a bad manifest is refused before the long work."""
    truth = np.concatenate([full_truth(manifest.with_images(), outputs) for manifest in manifests])
    check_classes(role, truth, outputs)
    rows = [(number, meme) for number, manifest in enumerate(manifests) for meme in manifest]
    weights = [_read_weight(manifests[number], meme, weight_column or _WEIGHT_COLUMN) for number, meme in rows]
    if weight_column and all(weight is None for weight in weights):
        raise ManifestError(f"no {role} meme has a value in the column {weight_column!r}")
    return Labelled(
        memes=[meme for _, meme in rows],
        truth=truth,
        weights=np.array([1.0 if weight is None else weight for weight in weights]),
        manifest_numbers=np.array([number for number, _ in rows]),
    )


def check_classes(role: str, truth: Floats, outputs: Sequence[Output], hint: str = "") -> None:
    main = truth[:, : len(main_outputs(outputs))]
    positives, negatives = int(main.sum()), int((1 - main).sum())
    if min(positives, negatives) < _MIN_MEMES_PER_CLASS:
        raise ManifestError(
            f"{role} needs at least {_MIN_MEMES_PER_CLASS} memes of each class, "
            f"and has {positives} hateful and {negatives} others{hint}"
        )


def apply_corrections(labelled: Labelled, contents: Sequence[Content], main: int) -> Corrections:
    """Give a meme's rows in an earlier manifest the label and the weight of its last row in a later one.

    Rows that repeat a meme within one manifest all stay, because published data sets have such rows.
    """
    numbers = labelled.manifest_numbers
    kept_by_image: defaultdict[str, list[int]] = defaultdict(list)
    last_word = np.arange(len(contents))
    for row, content in enumerate(contents):
        earlier = [other for other in kept_by_image[content.image] if numbers[other] < numbers[row]]
        if same := _same_meme(row, earlier, labelled.memes, contents):
            last_word[same] = row
        else:
            kept_by_image[content.image].append(row)
    corrected = Labelled(labelled.memes, labelled.truth[last_word], labelled.weights[last_word], numbers)
    repeated = np.flatnonzero(last_word != np.arange(len(contents)))
    changed = repeated[np.any(corrected.truth[repeated, :main] != labelled.truth[repeated, :main], axis=1)]
    kept = sorted(row for rows in kept_by_image.values() for row in rows if corrected.weights[row] > 0)
    return Corrections(corrected, kept, len(set(last_word[repeated])), len(set(last_word[changed])))


def _same_meme(row: int, others: list[int], memes: Sequence[Meme], contents: Sequence[Content]) -> list[int]:
    """Return which of `others`, all with this row's image file, are the same meme.

    The same picture with other words is another meme. OCR seldom spells a caption as a transcriber did, so where
    either side has no given caption the image decides, unless it is listed with several captions.
    """
    if same := [other for other in others if contents[other] == contents[row]]:
        return same
    by_ocr = memes[row].caption is None or all(memes[other].caption is None for other in others)
    return others if by_ocr and len({contents[other] for other in others}) == 1 else []


def _read_weight(manifest: Manifest, meme: Meme, column: str) -> float | None:
    value = meme.value(column)
    if value in (None, ""):
        return None
    try:
        weight = float(str(value))
    except ValueError:
        weight = math.nan
    if not 0 <= weight <= _MAX_WEIGHT:
        raise ManifestError(
            f"{manifest.where(meme)}: the weight {value!r} is not a number from 0 to {_MAX_WEIGHT:,.0f}"
        )
    return weight
