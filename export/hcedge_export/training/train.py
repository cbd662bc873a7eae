"""Training a model on labelled memes, and writing its folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from hcedge.arrays import Flags, Floats
from hcedge.bundle.settings import LongCaptions, Preprocessing, main_outputs, with_prevalence
from hcedge.evaluation.accuracy import Evaluation, summarise
from hcedge.evaluation.figures import LabelledScores
from hcedge.evaluation.thresholds import Choice, OperatingPoint, describe_useless
from hcedge.evaluation.traffic import check_prevalence
from hcedge.host.progress import log
from hcedge.host.staging import staged_folder
from hcedge.inference.decisions import identity, with_threshold
from hcedge.inference.score_table import Failure
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Manifest, Memes, as_manifest
from hcedge.manifests.targets import discover_outputs
from hcedge_export.errors import ModelError
from hcedge_export.model import folder
from hcedge_export.model.backbone import DEFAULT_BACKBONE, Backbone, load_backbone
from hcedge_export.model.head import Fusion, HeadShape
from hcedge_export.model.reference import Model, default_preprocessing
from hcedge_export.ocr import find_scripts
from hcedge_export.threads import limited_threads
from hcedge_export.training.dataset import Dataset, load_dataset, report_leaks
from hcedge_export.training.fitting import Recipe, fit_head
from hcedge_export.training.labels import read_labelled
from hcedge_export.training.rows import Rows

_DIM, _CROSS_DIM = 1024, 32
_RARE_SHARE = 0.2
_REFERENCE = "pytorch-reference"
# Training holds seven floats for each weight: itself, its gradient, AdamW's two moments, its average and two copies.
_BYTES_PER_WEIGHT = 28


@dataclass(frozen=True)
class Training:
    model: Path
    rows: int
    validation: Evaluation
    """The epoch, the blend and the threshold were chosen on these memes, so the figures flatter a little."""
    leaks: dict[str, int]
    """How many validation memes share their image, their caption, or both with a training meme."""
    failures: list[Failure]
    corrections: int = 0
    """How many memes got another label from a later manifest."""
    missed_target: str | None = None
    """Why the given threshold disappoints, if it does. For a missed target, the model has the nearest threshold."""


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
    recipe: Recipe = "default",
    threshold: float | str | None = None,
    prevalence: float | None = None,
    weight_column: str | None = None,
    keep_split: str | os.PathLike[str] | None = None,
    seed: int = 0,
    long_captions: LongCaptions | None = None,
    find_views: bool | None = None,
    ocr_scripts: Sequence[str | os.PathLike[str]] = (),
    limits: Limits | None = None,
    threads: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    notes: Sequence[str] = (),
    overwrite: bool = False,
) -> Training:
    """Fit a head on a frozen backbone's features, and write a model folder.

    Args:
        memes: One or more labelled manifests. A later one's label replaces an earlier one's for the same meme.
            Labels that are lists of names make a multi-label model.
        output: The model folder to write.
        val: Memes for choosing the epoch, the blend and the threshold. By default, a fifth of `memes`.
        backbone: An open_clip name, or a folder with `open_clip_config.json` and weights.
        pretrained: An open_clip tag or a weights file. By default, OpenAI's weights or the backbone's only tag.
        dim: The width of the projections and pre-output layers. By default 1024, and 32 for the cross fusions.
        layers: The number of pre-output layers.
        recipe: "paper" is the published one. It has no linear path, calibration, views or caption windows.
        threshold: A number, "f1", "precision=X", "recall=X", "fpr=X" or "flag_rate=X". By default 0.5, or the best F1
            for a rare class or several labels.
        prevalence: The share of hateful uploads in your traffic, which a precision or a flag rate refers to.
        weight_column: The column that says how much each row counts. By default, `weight` if there is one.
        keep_split: A model whose memes keep their side of the split. By default, the one that `output` replaces.
        find_views: Whether to trim margins and look for the picture in a screenshot. By default, as the recipe says.
        ocr_scripts: Further scripts for OCR to read, by name or as files. `export` then includes them too.
        threads: CPU threads. By default, as many as the process may use.
        cache: The folder of the feature cache. By default, in the user's cache folder.
        notes: Lines for the model card.
    """
    if recipe not in get_args(Recipe):
        raise ModelError(f"unknown recipe {recipe!r}: use {' or '.join(get_args(Recipe))}")
    sources = [memes] if isinstance(memes, str | os.PathLike | Manifest) else memes
    manifests = [as_manifest(source) for source in sources]
    outputs = discover_outputs(manifests)
    check_prevalence(prevalence)
    point = None if threshold is None else OperatingPoint.parse(threshold, prevalence)
    given = (
        read_labelled("training", manifests, outputs, weight_column),
        None if val is None else read_labelled("validation", [as_manifest(val)], outputs),
    )
    script_names = tuple(map(_lasting_name, ocr_scripts))
    scripts = find_scripts(script_names)
    earlier = Path(keep_split or output)
    sides = folder.read_split(earlier) if keep_split or folder.has_split(earlier) else {}
    with (
        limited_threads(threads),
        threadpool_limits(threads),  # This one is for scikit-learn's BLAS.
        staged_folder(Path(output), marker=folder.INDEX, overwrite=overwrite) as stage,
    ):
        towers = load_backbone(backbone, pretrained)
        shape = head_shape(towers, fusion, len(outputs), dim, projection_layers, layers)
        settings = recipe_preprocessing(towers, recipe, long_captions, find_views)
        preprocessor = Preprocessor(settings, towers.tokenizer, limits or Limits(), threads, ocr_scripts=scripts)
        data = load_dataset(*given, outputs, sides, towers, preprocessor, cache)
        leaks = report_leaks(data)
        training, validation = data.rows(held_out=False), data.rows(held_out=True)
        head = fit_head(shape, training, validation, seed, recipe)
        truth, scores = validation.main_truth, validation.main_scores(head)
        usual = default_threshold(training, validation, scores, recipe)
        threshold, missed_target = _settle_threshold(point, usual, truth, scores)
        outputs = with_prevalence(with_threshold(outputs, threshold), prevalence)
        model = Model(towers, head, settings, outputs, tuple(notes), ocr_scripts=script_names)
        folder.write_model(_with_provenance(model, data, recipe, missed_target), stage)
        if val is None:
            keys = (content.key for content in data.contents)
            folder.write_split(sides | dict(zip(keys, data.held_out.tolist(), strict=True)), stage)
    scored = LabelledScores.of(main_outputs(outputs), truth, scores)
    return Training(
        model=Path(output),
        rows=int((~data.held_out).sum()),
        validation=summarise(
            _REFERENCE, identity(model.fingerprint, _REFERENCE, outputs, settings), scored, prevalence
        ),
        leaks=leaks,
        failures=data.failures,
        corrections=data.corrections,
        missed_target=missed_target,
    )


def recipe_preprocessing(
    backbone: Backbone, recipe: Recipe, long_captions: LongCaptions | None = None, find_views: bool | None = None
) -> Preprocessing:
    """Take the settings that are not given from the recipe. The paper's sees the whole frame and cuts captions off."""
    published = recipe == "paper"
    long_captions = long_captions or ("truncate" if published else "windows")
    return default_preprocessing(backbone, long_captions, not published if find_views is None else find_views)


def default_threshold(training: Rows, validation: Rows, scores: Floats, recipe: Recipe) -> float:
    """Return 0.5, unless a class is so rare that its calibrated scores seldom reach that.

    A multi-label model gets the best F1 on its validation memes. A single rare class has too few of those, so it gets
    the best F1 that the scores themselves promise, as a score is the chance that its meme is hateful.
    """
    if recipe == "default" and validation.main > 1:
        return OperatingPoint("f1").meet(validation.main_truth, scores).threshold
    if recipe == "paper" or training.weights @ training.truth[:, 0] >= _RARE_SHARE * len(training.truth):
        return 0.5
    ranked = np.sort(scores[:, 0])[::-1]
    best = np.argmax(ranked.cumsum() / (np.arange(len(ranked)) + 1 + ranked.sum()))
    return float(ranked[best : best + 2].mean())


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
    dim = dim or (_CROSS_DIM if fusion.startswith("cross") else _DIM)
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


def _settle_threshold(point: OperatingPoint | None, usual: float, truth: Flags, scores: Floats) -> Choice:
    """Keep the model even if its threshold disappoints, because the fitted head is still good."""
    threshold, miss = point.meet(truth, scores) if point else Choice(usual)
    if not (problem := miss or describe_useless(truth, scores, threshold)):
        return Choice(threshold)
    message = f"On the validation memes, {problem}. The model is kept, with the threshold {threshold:g}."
    log.warning("%s", message)
    return Choice(threshold, message if point else None)


def _with_provenance(model: Model, data: Dataset, recipe: Recipe, missed_target: str | None) -> Model:
    seen = [content.image for content, held in zip(data.contents, data.held_out, strict=True) if not held]
    note = f"Trained by hcedge's {recipe} recipe on {len(seen)} memes, and validated on {data.held_out.sum()} more."
    return replace(model, notes=(*model.notes, note, *filter(None, [missed_target])), trained_on=frozenset(seen))


def _lasting_name(script: str | os.PathLike[str]) -> str:
    """Make a file's path absolute, so that `export` finds it from another working directory."""
    path = Path(script)
    return str(path.absolute() if path.suffix and path.is_file() else path)
