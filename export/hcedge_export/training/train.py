"""From labelled memes to a model folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from hcedge.arrays import Flags
from hcedge.errors import ManifestError
from hcedge.evaluation import Evaluation, summarise
from hcedge.limits import Limits
from hcedge.manifests import Manifest, Meme, Memes, as_manifest
from hcedge.preprocessing import LongCaptions, Preprocessor
from hcedge.runs import Failure
from hcedge_export.errors import ModelError
from hcedge_export.model import folder
from hcedge_export.model.backbone import DEFAULT_BACKBONE, Backbone, load_backbone
from hcedge_export.model.head import Fusion, HeadShape
from hcedge_export.model.reference import HATEFUL, Model, default_preprocessing
from hcedge_export.model.tokenizer import clip_tokenizer
from hcedge_export.staging import staged_folder
from hcedge_export.training.cache import open_cache
from hcedge_export.training.features import Example, extract_features
from hcedge_export.training.fitting import Rows, fit_head

_DEFAULT_DIM = {"align": 1024, "cross": 32}
_VALIDATION_SHARE = 0.2
_MIN_ROWS_PER_CLASS = 2
_BYTES_PER_WEIGHT = 28  # the weight, its gradient, AdamW's two moments, the running average and two best copies


@dataclass(frozen=True)
class Training:
    model: Path
    rows: int
    validation: Evaluation
    """The epoch and the calibration were chosen on these rows, so the figures flatter the model a little."""
    failures: list[Failure]


@dataclass(frozen=True)
class _Labelled:
    examples: list[Example]
    truth: Flags

    def where(self, keep: Flags) -> "_Labelled":
        return _Labelled([self.examples[row] for row in np.flatnonzero(keep)], self.truth[keep])

    def rows(self) -> Rows:
        return Rows.of([example.features for example in self.examples], self.truth)


def train(
    memes: Memes | Sequence[Memes],
    output: str | os.PathLike[str],
    *,
    val: Memes | None = None,
    backbone: str = DEFAULT_BACKBONE,
    pretrained: str | None = None,
    fusion: Fusion = "align",
    dim: int | None = None,
    layers: int = 1,
    seed: int = 0,
    long_captions: LongCaptions = "windows",
    limits: Limits | None = None,
    cache: str | os.PathLike[str] | None = None,
    notes: Sequence[str] = (),
    overwrite: bool = False,
) -> Training:
    """Fit a head on frozen CLIP features, and write a model folder.

    Args:
        memes: One or more labelled manifests.
        output: The model folder to write.
        val: Memes for choosing the epoch and calibrating. By default, a fifth of `memes`, chosen by content.
        backbone: An open_clip name, or a folder with `open_clip_config.json` and weights.
        pretrained: An open_clip tag or a weights file. By default, OpenAI's weights.
        dim: The width of the projections and pre-output layers. By default, 1024 for align and 32 for cross.
        layers: How many pre-output layers.
        cache: The folder of the feature cache. By default, in the user's cache folder.
        notes: Lines for the model card.
    """
    sources = [memes] if isinstance(memes, str | os.PathLike | Manifest) else memes
    listed, truth = _read("training", [as_manifest(source) for source in sources])
    val_listed, val_truth = _read("validation", [as_manifest(val)]) if val is not None else ([], truth[:0])
    with staged_folder(Path(output), marker=folder.INDEX, overwrite=overwrite) as stage:
        towers = load_backbone(backbone, pretrained)
        shape = _head_shape(towers, fusion, dim or _DEFAULT_DIM[fusion], layers)
        preprocessor = Preprocessor(default_preprocessing(towers, long_captions), clip_tokenizer(), limits or Limits())
        with open_cache(cache) as features:
            results = extract_features(listed + val_listed, towers, preprocessor, features)
        failures = [result for result in results if isinstance(result, Failure)]
        training, validation = _split(results, np.concatenate([truth, val_truth]), len(listed), failures)
        head = fit_head(shape, training.rows(), validation.rows(), seed)
        notes = (
            *notes,
            f"Trained by hcedge on {len(training.truth)} memes, and calibrated on {len(validation.truth)} more.",
        )
        seen = frozenset(example.image_hash for example in training.examples)
        folder.write_model(Model(towers, head, preprocessor.settings, (HATEFUL,), notes, seen), stage)
    scores = torch.sigmoid(validation.rows().served_logits(head)).numpy()
    report = summarise("pytorch-reference", validation.truth, scores, HATEFUL.threshold, [])
    return Training(Path(output), len(training.truth), report, failures)


def _read(role: str, manifests: Sequence[Manifest]) -> tuple[list[Meme], Flags]:
    truth = np.concatenate([manifest.truth() for manifest in manifests])
    _check_classes(role, truth)
    return [meme for manifest in manifests for meme in manifest], truth


def _check_classes(role: str, truth: Flags, hint: str = "") -> None:
    if min(truth.sum(), (~truth).sum()) < _MIN_ROWS_PER_CLASS:
        raise ManifestError(
            f"{role} needs at least {_MIN_ROWS_PER_CLASS} memes of each class, "
            f"and has {truth.sum()} hateful and {(~truth).sum()} others{hint}"
        )


def _head_shape(backbone: Backbone, fusion: Fusion, dim: int, layers: int) -> HeadShape:
    architecture = backbone.spec.architecture
    shape = HeadShape(fusion, (architecture.vision_cfg.width, dim), (architecture.text_cfg.width, dim), (dim,) * layers)
    needed, present = shape.weight_count * _BYTES_PER_WEIGHT, psutil.virtual_memory().total
    if needed > present:
        raise ModelError(
            f"training a head of {shape.weight_count:,} weights takes about {needed / 1e9:.0f} GB, "
            f"and this machine has {present / 1e9:.0f} GB: lower --dim"
        )
    return shape


def _split(
    results: Sequence[Example | Failure], truth: Flags, training_rows: int, failures: Sequence[Failure]
) -> tuple[_Labelled, _Labelled]:
    """The readable memes, for training and for validation. Rows past `training_rows` came from `val`."""
    readable = np.array([isinstance(result, Example) for result in results])
    memes = _Labelled([result for result in results if isinstance(result, Example)], truth[readable])
    if training_rows < len(results):
        held_out = np.flatnonzero(readable) >= training_rows
    else:
        held_out = np.array([int(meme.image_hash[:8], 16) / 16**8 < _VALIDATION_SHARE for meme in memes.examples], bool)
    hint = f". {len(failures)} could not be read, the first: {failures[0].error}" if failures else ": add memes"
    _check_classes("training", memes.truth[~held_out], hint)
    _check_classes("validation", memes.truth[held_out], hint)
    return memes.where(~held_out), memes.where(held_out)
