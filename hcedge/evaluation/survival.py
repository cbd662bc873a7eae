"""Measuring how many of a model's decisions survive the edits that a meme meets as it is passed around."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from hcedge.arrays import Flags, Interval
from hcedge.evaluation.edits import EDITS
from hcedge.evaluation.intervals import wilson
from hcedge.evaluation.metrics import Confusion
from hcedge.host.progress import progress
from hcedge.inference.prediction import Prediction
from hcedge.inference.predictor import Pair, Predictor
from hcedge.inputs import images
from hcedge.manifests import Meme


class EditFigures(msgspec.Struct):
    """What one edit does. A copy that could not be scored has lost its decision, and is not flagged."""

    still_flagged: float | None
    """The share of the rightly flagged memes whose copy is flagged too. It is None if there are no such memes."""
    interval: Interval
    """Wilson's 95% interval of `still_flagged`."""
    same_decision: float
    false_positive_rate: float | None
    failed: int


class Survival(msgspec.Struct):
    rightly_flagged: int
    false_positive_rate: float | None
    """The rate on the memes as they are."""
    edits: dict[str, EditFigures]


def measure_survival(
    predictor: Predictor, memes: Sequence[Meme], originals: Sequence[Prediction], truth: Flags
) -> Survival:
    """Score a copy of each meme under each edit. `truth` [memes] says whether a meme has any label.

    A copy has its meme's given caption. If there is none, OCR reads the copy, with any text that the edit added.
    """

    def copies() -> Iterator[Pair]:
        for meme, original in zip(memes, originals, strict=True):
            # Of an animation, the frame that gave the score is edited.
            frames = images.frames(meme.image, predictor.preprocessor.limits)
            picture = next(frame.flat.copy() for frame in frames if frame.number == original.frame)
            yield from ((edit(picture), meme.caption) for edit in EDITS.values())

    predictions = progress(predictor.predict_many(copies()), "Edited copies", total=len(memes) * len(EDITS))
    labels = np.array([np.nan if copy.error else copy.label for copy in predictions]).reshape(len(memes), len(EDITS))
    before = np.array([original.label for original in originals], bool)
    caught = before & truth

    def figures(column: int) -> EditFigures:
        flagged = labels[:, column] == 1
        return EditFigures(
            still_flagged=float(flagged[caught].mean()) if caught.any() else None,
            interval=wilson(int(flagged[caught].sum()), int(caught.sum())),
            same_decision=float(np.mean(labels[:, column] == before)),
            false_positive_rate=Confusion.count(truth, flagged).false_positive_rate,
            failed=int(np.isnan(labels[:, column]).sum()),
        )

    by_edit = {name: figures(column) for column, name in enumerate(EDITS)}
    return Survival(int(caught.sum()), Confusion.count(truth, before).false_positive_rate, by_edit)
