"""From labelled manifests to features and labels, on the two sides of a split."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.bundle.settings import Output, main_outputs
from hcedge.errors import ManifestError
from hcedge.host.progress import log
from hcedge.inference.score_table import Failure
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Manifest, Meme
from hcedge.manifests.targets import full_truth
from hcedge_export.features.cache import open_cache
from hcedge_export.features.extraction import Content, Example, extract_features
from hcedge_export.model.backbone import Backbone
from hcedge_export.training.fitting import Rows
from hcedge_export.training.splitting import count_leaks, hold_out

_MIN_ROWS_PER_CLASS = 2


@dataclass(frozen=True)
class Dataset:
    """The memes that could be read, with their features, their labels [memes, outputs] and their side of the split."""

    outputs: tuple[Output, ...]
    examples: list[Example]
    truth: Floats
    held_out: Flags
    failures: list[Failure]

    @property
    def contents(self) -> list[Content]:
        return [example.content for example in self.examples]

    def rows(self, *, held_out: bool) -> Rows:
        rows = np.flatnonzero(self.held_out == held_out)
        return Rows.of([self.examples[row].features for row in rows], self.truth[rows], len(main_outputs(self.outputs)))


def read_labelled(role: str, manifests: Sequence[Manifest], outputs: Sequence[Output]) -> tuple[list[Meme], Floats]:
    truth = np.concatenate([full_truth(manifest, outputs) for manifest in manifests])
    _check_classes(role, truth, outputs)
    return [meme for manifest in manifests for meme in manifest], truth


def _check_classes(role: str, truth: Floats, outputs: Sequence[Output], hint: str = "") -> None:
    main = truth[:, : len(main_outputs(outputs))]
    positives, negatives = int(main.sum()), int((1 - main).sum())
    if min(positives, negatives) < _MIN_ROWS_PER_CLASS:
        raise ManifestError(
            f"{role} needs at least {_MIN_ROWS_PER_CLASS} memes of each class, "
            f"and has {positives} hateful and {negatives} others{hint}"
        )


def load_dataset(
    training: tuple[list[Meme], Floats],
    validation: tuple[list[Meme], Floats] | None,
    outputs: tuple[Output, ...],
    sides: Mapping[str, bool],
    backbone: Backbone,
    preprocessor: Preprocessor,
    cache: str | os.PathLike[str] | None,
) -> Dataset:
    parts = [training] if validation is None else [training, validation]
    with open_cache(cache) as features:
        results = extract_features([meme for memes, _ in parts for meme in memes], backbone, preprocessor, features)
    examples = [result for result in results if isinstance(result, Example)]
    failures = [result for result in results if isinstance(result, Failure)]
    readable = np.flatnonzero([isinstance(result, Example) for result in results])
    truth = np.concatenate([truth for _, truth in parts])[readable]
    held_out = hold_out([e.content for e in examples], sides) if validation is None else readable >= len(training[0])
    hint = f". {len(failures)} could not be read, the first: {failures[0].error}" if failures else ": add memes"
    _check_classes("training", truth[~held_out], outputs, hint)
    _check_classes("validation", truth[held_out], outputs, hint)
    return Dataset(outputs, examples, truth, held_out, failures)


def report_leaks(data: Dataset) -> dict[str, int]:
    leaks = count_leaks(data.contents, data.held_out)
    if any(leaks.values()):
        log.warning(
            "Of %d validation memes, %d share their image with a training meme, %d their caption, and %d both",
            *(data.held_out.sum(), *leaks.values()),
        )
    return leaks
