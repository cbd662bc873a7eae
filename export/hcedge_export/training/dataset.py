"""Turning labelled memes into features and labels, on the two sides of a split."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from hcedge.arrays import Flags, Floats
from hcedge.bundle.settings import Output, main_outputs
from hcedge.host.progress import log
from hcedge.inference.score_table import Failure
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Meme
from hcedge_export.errors import ModelError
from hcedge_export.features.cache import open_cache
from hcedge_export.features.extraction import Content, Example, ReadMeme, compute_features, read_memes
from hcedge_export.model.backbone import Backbone
from hcedge_export.training.labels import Labelled, apply_corrections, check_classes
from hcedge_export.training.rows import Rows
from hcedge_export.training.scripts import warn_of_unreadable_scripts
from hcedge_export.training.splitting import count_leaks, hold_out


@dataclass(frozen=True)
class Dataset:
    """The memes that could be read, with their features, their labels and their side of the split."""

    outputs: tuple[Output, ...]
    examples: list[Example]
    truth: Floats  # [memes, outputs]
    weights: Floats  # [memes]
    held_out: Flags
    failures: list[Failure]
    corrections: int
    """How many memes got another label from a later manifest."""
    no_caption: Floats
    """The text tower's features of the empty caption."""

    @property
    def contents(self) -> list[Content]:
        return [example.content for example in self.examples]

    def rows(self, *, held_out: bool) -> Rows:
        rows = np.flatnonzero(self.held_out == held_out)
        features = [self.examples[row].features for row in rows]
        found = Rows.of(features, self.truth[rows], len(main_outputs(self.outputs)), self.weights[rows])
        return replace(found, no_caption=torch.tensor(self.no_caption))


def load_dataset(
    training: Labelled,
    validation: Labelled | None,
    outputs: tuple[Output, ...],
    sides: Mapping[str, bool],
    backbone: Backbone,
    preprocessor: Preprocessor,
    cache: str | os.PathLike[str] | None,
) -> Dataset:
    """Compute the features and apply the corrections. Without `validation`, split the memes, keeping known `sides`."""
    parts = [training] if validation is None else [training, validation]
    with open_cache(cache) as opened:
        read = read_memes([*(meme for part in parts for meme in part.memes), _blank_meme()], preprocessor, opened)
        warn_of_unreadable_scripts([meme.caption for meme in read if isinstance(meme, ReadMeme)], backbone)
        *results, blank = compute_features(read, backbone, preprocessor, opened)
    if isinstance(blank, Failure):
        raise ModelError(f"not even a small blank image can be read: {blank.error}")
    failures = [result for result in results if isinstance(result, Failure)]
    training, examples = _readable(training, results[: len(training.memes)])
    training, examples, corrections = _corrected(training, examples, outputs)
    if validation is None:
        truth, weights = training.truth, training.weights
        held_out = hold_out([example.content for example in examples], sides)
    else:
        validation, held = _readable(validation, results[-len(validation.memes) :])
        truth = np.concatenate([training.truth, validation.truth])
        weights = np.concatenate([training.weights, np.ones(len(held))])
        held_out, examples = np.arange(len(truth)) >= len(examples), examples + held
    hint = f". {len(failures)} could not be read. The first: {failures[0].error}" if failures else ": add memes"
    check_classes("training", truth[~held_out], outputs, hint)
    check_classes("validation", truth[held_out], outputs, hint)
    return Dataset(outputs, examples, truth, weights, held_out, failures, corrections, blank.features.text[0])


def report_leaks(data: Dataset) -> dict[str, int]:
    leaks = count_leaks(data.contents, data.held_out)
    if any(leaks.values()):
        log.warning(
            "Of %d validation memes, %d share their image with a training meme, %d their caption, and %d both",
            *(data.held_out.sum(), *leaks.values()),
        )
    return leaks


def _blank_meme() -> Meme:
    """Return a meme with the empty caption, which gets that caption's features by the same path as any other's."""
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "PNG")
    return Meme("blank", file.getvalue(), "")


def _readable(labelled: Labelled, results: Sequence[Example | Failure]) -> tuple[Labelled, list[Example]]:
    examples = {row: result for row, result in enumerate(results) if isinstance(result, Example)}
    return labelled.take(list(examples)), list(examples.values())


def _corrected(
    labelled: Labelled, examples: list[Example], outputs: Sequence[Output]
) -> tuple[Labelled, list[Example], int]:
    found = apply_corrections(labelled, [example.content for example in examples], len(main_outputs(outputs)))
    if found.repeated:
        log.info(
            "Corrections: a later manifest replaced the labels of %d memes, and repeated those of %d",
            *(found.changed, found.repeated - found.changed),
        )
    if weighted := np.count_nonzero(labelled.weights != 1):
        log.info("Weights: %d rows have a weight other than 1", weighted)
    return found.labelled.take(found.kept), [examples[row] for row in found.kept], found.changed
