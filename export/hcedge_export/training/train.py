"""From labelled memes to a model folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import psutil

from hcedge.bundle.settings import LongCaptions, Output, main_outputs
from hcedge.evaluation.accuracy import Evaluation, summarise
from hcedge.evaluation.figures import LabelledScores
from hcedge.evaluation.thresholds import OperatingPoint
from hcedge.host.staging import staged_folder
from hcedge.inference.score_table import Failure
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Manifest, Memes, as_manifest
from hcedge.manifests.targets import discover_outputs
from hcedge_export.errors import ModelError
from hcedge_export.model import folder
from hcedge_export.model.backbone import DEFAULT_BACKBONE, Backbone, load_backbone
from hcedge_export.model.head import Fusion, Head, HeadShape
from hcedge_export.model.reference import Model, default_preprocessing
from hcedge_export.model.tokenizer import clip_tokenizer
from hcedge_export.training.dataset import load_dataset, read_labelled, report_leaks
from hcedge_export.training.fitting import Rows, fit_head

_BYTES_PER_WEIGHT = 28  # the weight, its gradient, AdamW's two moments, the running average and two best copies


@dataclass(frozen=True)
class Training:
    model: Path
    rows: int
    validation: Evaluation
    """The epoch, the calibration and the threshold were chosen on these memes, so the figures flatter a little."""
    leaks: dict[str, int]
    """How many validation memes share their image, their caption, or both with a training meme."""
    failures: list[Failure]


def train(
    memes: Memes | Sequence[Memes],
    output: str | os.PathLike[str],
    *,
    val: Memes | None = None,
    backbone: str = DEFAULT_BACKBONE,
    pretrained: str | None = None,
    fusion: Fusion = "align",
    dim: int | None = None,
    projection_layers: int = 1,
    layers: int = 1,
    recipe: Literal["default", "paper"] = "default",
    threshold: float | str | None = None,
    keep_split: str | os.PathLike[str] | None = None,
    seed: int = 0,
    long_captions: LongCaptions | None = None,
    limits: Limits | None = None,
    cache: str | os.PathLike[str] | None = None,
    notes: Sequence[str] = (),
    overwrite: bool = False,
) -> Training:
    """Fit a head on frozen CLIP features, and write a model folder.

    Args:
        memes: One or more labelled manifests. Labels that are lists of names make a multi-label model.
        output: The model folder to write.
        val: Memes for choosing the epoch, the calibration and the threshold. By default, a fifth of `memes`.
        backbone: An open_clip name, or a folder with `open_clip_config.json` and weights.
        pretrained: An open_clip tag or a weights file. By default, OpenAI's weights.
        dim: The width of the projections and pre-output layers. By default 1024, and 32 for the cross fusions.
        layers: How many pre-output layers.
        recipe: "paper" is the published one: best validation AUROC, no calibration, and long captions cut off.
        threshold: A number, "f1", "precision=X" or "fpr=X". By default 0.5, or "f1" for calibrated multi-label.
        keep_split: A model whose memes keep their side. By default, the one that `output` replaces.
        cache: The folder of the feature cache. By default, in the user's cache folder.
        notes: Lines for the model card.
    """
    sources = [memes] if isinstance(memes, str | os.PathLike | Manifest) else memes
    manifests = [as_manifest(source) for source in sources]
    outputs = discover_outputs(manifests)
    point = operating_point(threshold, outputs, recipe)
    given = (
        read_labelled("training", manifests, outputs),
        None if val is None else read_labelled("validation", [as_manifest(val)], outputs),
    )
    earlier = Path(keep_split or output)
    sides = folder.read_split(earlier) if keep_split or folder.has_split(earlier) else {}
    with staged_folder(Path(output), marker=folder.INDEX, overwrite=overwrite) as stage:
        towers = load_backbone(backbone, pretrained)
        shape = head_shape(towers, fusion, len(outputs), dim, projection_layers, layers)
        settings = default_preprocessing(towers, long_captions or ("truncate" if recipe == "paper" else "windows"))
        data = load_dataset(
            *given, outputs, sides, towers, Preprocessor(settings, clip_tokenizer(), limits or Limits()), cache
        )
        leaks = report_leaks(data)
        validation = data.rows(held_out=True)
        head = fit_head(shape, data.rows(held_out=False), validation, seed, recipe)
        scored = score_rows(head, validation, outputs, point)
        seen = [content for content, held in zip(data.contents, data.held_out, strict=True) if not held]
        note = f"Trained by hcedge's {recipe} recipe on {len(seen)} memes, and validated on {len(scored.truth)} more."
        outputs = (*scored.outputs, *outputs[len(scored.outputs) :])
        folder.write_model(
            Model(towers, head, settings, outputs, (*notes, note), frozenset(c.image for c in seen)), stage
        )
        if val is None:
            keys = (content.key for content in data.contents)
            folder.write_split(sides | dict(zip(keys, data.held_out.tolist(), strict=True)), stage)
    return Training(Path(output), len(seen), summarise("pytorch-reference", scored, []), leaks, data.failures)


def operating_point(threshold: float | str | None, outputs: Sequence[Output], recipe: str) -> OperatingPoint:
    """Most labels of a multi-label model are rare, and a calibrated score for a rare label seldom reaches 0.5."""
    usual = "f1" if recipe == "default" and len(main_outputs(outputs)) > 1 else 0.5
    return OperatingPoint.parse(usual if threshold is None else threshold)


def score_rows(head: Head, rows: Rows, outputs: Sequence[Output], point: OperatingPoint) -> LabelledScores:
    """The main outputs' served scores, with the threshold that `point` chooses on them."""
    truth, scores = (
        rows.truth[:, : rows.main].bool().numpy(),
        rows.served_logits(head)[:, : rows.main].sigmoid().numpy(),
    )
    threshold = point.choose(truth, scores)
    return LabelledScores(tuple(Output(output.name, threshold) for output in main_outputs(outputs)), truth, scores)


def head_shape(
    backbone: Backbone,
    fusion: Fusion,
    outputs: int,
    dim: int | None = None,
    projection_layers: int = 1,
    layers: int = 1,
) -> HeadShape:
    if fusion not in get_args(Fusion):
        raise ModelError(f"unknown fusion {fusion!r}: use {', '.join(get_args(Fusion))}")
    dim = dim or (32 if fusion.startswith("cross") else 1024)
    architecture, projection = backbone.spec.architecture, (dim,) * projection_layers
    image, text = (architecture.vision_cfg.width, *projection), (architecture.text_cfg.width, *projection)
    shape = HeadShape(fusion, image, text, (dim,) * layers, outputs)
    needed, present = shape.weight_count * _BYTES_PER_WEIGHT, psutil.virtual_memory().total
    if needed > present:
        raise ModelError(
            f"training a head of {shape.weight_count:,} weights takes about {needed / 1e9:.0f} GB, "
            f"and this machine has {present / 1e9:.0f} GB: lower --dim"
        )
    return shape
