"""The order in which a moderator should see uploads."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Floats
from hcedge.evaluation.doubts import doubts, feature_row
from hcedge.inference.prediction import FailedPrediction, Prediction
from hcedge.inference.predictor import Inference
from hcedge.manifests import Columns, Manifest, Meme
from hcedge.manifests.labels import read_labels
from hcedge.manifests.sources import MemeList


@dataclass
class Upload:
    meme: Meme
    prediction: Prediction
    label: bool | None
    """Whether the manifest calls it hateful, or None if it has no label."""
    doubt: float | None = None
    """The estimated probability that this label is wrong."""

    @property
    def score(self) -> float | None:
        """The score or, for an upload whose text is unread, the score of the picture alone."""
        result = self.prediction
        return result.picture_score if isinstance(result, FailedPrediction) else result.score


def order_uploads(scored: Iterable[tuple[Meme, Inference]], labels: Iterable[bool | None]) -> list[Upload]:
    """Sort scored memes with the most urgent first. If labels cannot judge each other, the scores judge them."""
    uploads, labelled, rows = [], list[Upload](), list[Floats]()
    for label, (meme, inference) in zip(labels, scored, strict=True):
        uploads.append(upload := Upload(meme, inference.prediction, label))
        if label is not None and inference.features and not inference.prediction.error:
            upload.doubt = abs(label - inference.prediction.score)
            labelled.append(upload)
            rows.append(feature_row(inference.features))
    if (found := doubts(rows, np.array([upload.label for upload in labelled], bool))) is not None:
        for upload, doubt in zip(labelled, found.tolist(), strict=True):
            upload.doubt = doubt
    return sorted(uploads, key=_urgency, reverse=True)


def _urgency(upload: Upload) -> tuple[int, float]:
    if upload.doubt is not None:
        return 3, upload.doubt
    group = 1 if upload.prediction.error else 2 if upload.prediction.label else 0
    return group, -1 if upload.score is None else upload.score


def given_labels(memes: MemeList, *, multi_label: bool) -> list[bool | None]:
    """Read the labels that there are. For a multi-label model, a meme is hateful if it has any label."""
    columns, where = (memes.columns, memes.where) if isinstance(memes, Manifest) else (Columns(), lambda meme: meme.id)
    written = {
        row: (str(where(meme)), bool(meme.label) if multi_label and isinstance(meme.label, list) else meme.label)
        for row, meme in enumerate(memes)
        if meme.label not in (None, "")
    }
    labels = dict(zip(written, read_labels(written.values(), columns.positive, columns.negative), strict=True))
    return [labels.get(row) for row in range(len(memes))]
