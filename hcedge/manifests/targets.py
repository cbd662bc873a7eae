"""Deriving a model's outputs from manifests' labels, and tables of the right answers for those outputs."""

from collections.abc import Iterable, Sequence

import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.bundle.settings import HATEFUL, Output, main_outputs
from hcedge.errors import ManifestError
from hcedge.manifests import Manifest, Meme
from hcedge.manifests.labels import is_binary_name

# The fine-grained files of Hateful Memes name the protected category and the type of attack.
_AUXILIARY_COLUMNS = {"gold_pc": "pc", "gold_attack": "attack"}


def discover_outputs(manifests: Sequence[Manifest]) -> tuple[Output, ...]:
    """Labels that are lists of names make a multi-label model. Fine-grained columns add auxiliary outputs."""
    names: set[str] = set()
    auxiliary: set[str] = set()
    for manifest in manifests:
        for meme in manifest:
            if isinstance(meme.label, list) and not manifest.columns.positive:
                names.update(map(str, meme.label))
            auxiliary.update(_auxiliary_labels(manifest, meme))
    if all(map(is_binary_name, names)):
        main = [HATEFUL]
    elif len(names) == 1:
        raise ManifestError(f"the only label is {names.pop()!r}: for a model with one output, label memes 0 or 1")
    else:
        main = [Output(name) for name in sorted(names)]
    return (*main, *(Output(name, auxiliary=True) for name in sorted(auxiliary)))


def main_truth(manifest: Manifest, outputs: Iterable[Output]) -> Flags:
    """Return the labels as flags, shaped [memes, main outputs]."""
    names = [output.name for output in main_outputs(outputs)]
    if len(names) == 1:
        return manifest.truth()[:, None]
    truth = np.zeros((len(manifest), len(names)), bool)
    for row, meme in zip(truth, manifest, strict=True):
        if not isinstance(meme.label, list):
            raise ManifestError(f"{manifest.where(meme)}: a multi-label model needs a list of label names")
        if unknown := [name for name in map(str, meme.label) if name not in names]:
            raise ManifestError(f"{manifest.where(meme)}: the model has no label {unknown[0]!r}, only {names}")
        row[[names.index(str(name)) for name in meme.label]] = True
    return truth


def full_truth(manifest: Manifest, outputs: Sequence[Output]) -> Floats:
    """Return the labels as 0 and 1, shaped [memes, outputs], with NaN where a meme lacks a fine-grained column."""
    auxiliary = [output.name for output in outputs if output.auxiliary]
    known = [_auxiliary_labels(manifest, meme, auxiliary) for meme in manifest]
    details = [[labels.get(name, np.nan) for name in auxiliary] for labels in known]
    return np.hstack([main_truth(manifest, outputs), details]).astype(np.float32)


def _auxiliary_labels(manifest: Manifest, meme: Meme, others: Sequence[str] = ()) -> dict[str, bool]:
    """Return the details that a meme has as True, and as False those `others` that its columns leave out."""
    labels: dict[str, bool] = {}
    for column, prefix in _AUXILIARY_COLUMNS.items():
        if (values := meme.fields.get(column)) is None:
            continue
        if not isinstance(values, list):
            raise ManifestError(f"{manifest.where(meme)}: {column} must be a JSON list of names")
        labels |= {name: False for name in others if name.startswith(f"{prefix}.")}
        labels |= {f"{prefix}.{name}": True for name in values if name != f"{prefix}_empty"}
    return labels
