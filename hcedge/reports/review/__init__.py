"""The review page, on which a moderator decides about uploads and downloads the decisions as a manifest."""

import os
from dataclasses import dataclass
from pathlib import Path

from hcedge.bundle.settings import main_outputs
from hcedge.errors import ManifestError
from hcedge.host.files import check_free, whole_file
from hcedge.inference.classifier import Classifier
from hcedge.inference.score_table import Failure, infer_memes
from hcedge.manifests.sources import MemeList, list_memes
from hcedge.reports.review.ordering import Upload, given_labels, order_uploads
from hcedge.reports.review.writing import write_page

MAX_UPLOADS = 5000
"""A page holds its pictures, so this many make a file of about 140 MB."""


@dataclass(frozen=True)
class Review:
    uploads: list[Upload]
    """The uploads on the page, in its order."""
    failures: list[Failure]
    """Every upload that has no score, whether or not it is on the page."""


def review(
    classifier: Classifier,
    memes: str | os.PathLike[str] | MemeList,
    output: str | os.PathLike[str],
    *,
    top: int | None = None,
    overwrite: bool = False,
) -> Review:
    """Score the memes, and write them to one HTML page that works offline.

    Memes that have labels come first, by how likely the label is wrong. Of the others, the flagged ones come first,
    then those that have no score, and then those that passed. `top` keeps only the first of them.
    """
    check_free(output := Path(output), overwrite=overwrite)
    listed = list_memes(Path(memes), output=output) if isinstance(memes, str | os.PathLike) else memes
    if top is not None and top < 1:
        raise ValueError("top must be at least 1")
    if min(len(listed), top or len(listed)) > MAX_UPLOADS:
        raise ManifestError(
            f"a page holds at most {MAX_UPLOADS:,} uploads, and there are {len(listed):,}",
            remedy=f"Split them, or keep the first in the page's order with --top {MAX_UPLOADS} or fewer",
        )
    if any(isinstance(meme.image, bytes) for meme in listed):
        raise ManifestError("a decision names its image's file, and these memes have none", remedy="Save them as files")
    multi_label = len(main_outputs(classifier.outputs)) > 1
    labels = given_labels(listed, multi_label=multi_label)
    uploads = order_uploads(infer_memes(classifier, listed, len(labels)), labels)
    with whole_file(output) as file:
        write_page(file, output, classifier, uploads[:top], len(uploads))
    failures = [Failure(upload.meme.id, error) for upload in uploads if (error := upload.prediction.error)]
    return Review(uploads[:top], failures)
