"""Why a meme got its score, found by hiding one word or one region at a time (occlusion) and scoring it again."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from hcedge.arrays import Floats, Pixels
from hcedge.bundle.settings import main_outputs
from hcedge.inference.classifier import Classifier
from hcedge.inference.known import Neighbour, Query
from hcedge.inference.prediction import Prediction
from hcedge.inference.towers import Features, encode_frames, encode_windows, score_views
from hcedge.inputs.images import ImageSource

GRID = 4
"""The picture is cut into this many rows and columns of regions."""

_MAX_WORDS = 100  # A caption with more distinct words has them hidden in groups, which bounds the work.
_NEIGHBOURS = 5
_SCORE_MARGIN = 1e-7  # A float32 score can be no closer to 1 than this, without being 1.

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


@dataclass(frozen=True)
class Word:
    text: str
    score_without: float
    effect: float
    """How much the word adds to the log-odds of the score. Unlike the score itself, these still move near 0 and 1."""


@dataclass(frozen=True)
class Region:
    row: int
    column: int
    """Both are counted from 0, at the top left."""
    score_without: float
    effect: float
    """How much the region adds to the log-odds of the score."""


@dataclass(frozen=True)
class Reasons:
    """What moved one meme's score. What pushed hardest towards the model's decision comes first in each list."""

    prediction: Prediction
    caption: str
    words: list[Word]
    regions: list[Region]
    nearest: list[Neighbour] | None
    """The most similar known memes, or None if the classifier has no file of them."""
    picture: Pixels = field(repr=False, compare=False)
    """The picture that gave the score, as the image tower sees it."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result and its reasons as `hcedge why --json` writes them."""
        return self.prediction.to_dict() | {
            "words": [asdict(word) for word in self.words],
            "regions": [asdict(region) for region in self.regions],
            "nearest": [asdict(known) for known in self.nearest or []],
        }


def why(classifier: Classifier, image: ImageSource, caption: str | None = None) -> Reasons:
    """Find the words and regions that moved a meme's score. Without a caption, OCR reads it from the image.

    Hiding a region leaves the caption as it is, and hiding a word leaves the picture as it is.
    """
    meme, features, prediction = classifier.examine(image, caption)
    deciding = int(np.argmax(_scores(classifier, [Features(row[None], features.text) for row in features.image])))
    picture, score = meme.pixels[deciding], prediction.score
    words = _hide_words(classifier, meme.caption, features.image[deciding], score)
    regions = _hide_regions(classifier, picture, features.text, score)
    flagged = any(prediction.scores[output.name] >= output.threshold for output in main_outputs(classifier.outputs))
    known = classifier.known
    return Reasons(
        prediction,
        meme.caption,
        sorted(words, key=lambda word: word.effect, reverse=flagged),
        sorted(regions, key=lambda region: region.effect, reverse=flagged),
        None if known is None else known.nearest(Query(meme, features, classifier.preprocessor), _NEIGHBOURS),
        picture,
    )


def _hide_words(classifier: Classifier, caption: str, image: Floats, score: float) -> list[Word]:
    """Hide all occurrences of a word together, or else a repeated word would seem to have no effect."""
    spellings = list({word.casefold(): word for word in _WORD.findall(caption)}.values())
    size = max(math.ceil(len(spellings) / _MAX_WORDS), 1)
    words = []
    for start in range(0, len(spellings), size):
        hidden = spellings[start : start + size]
        windows = classifier.preprocessor.windows(_without(caption, {word.casefold() for word in hidden}))
        (without,) = _scores(classifier, [Features(image[None], encode_windows(classifier.backend, windows))])
        words.append(Word(" ".join(hidden), without, _log_odds(score) - _log_odds(without)))
    return words


def _without(caption: str, hidden: set[str]) -> str:
    return _WORD.sub(lambda word: "" if word[0].casefold() in hidden else word[0], caption)


def _hide_regions(classifier: Classifier, picture: Pixels, text: Floats, score: float) -> list[Region]:
    """Paint each region in the picture's mean colour, which adds as little as a patch can."""
    cells = list(itertools.product(range(GRID), repeat=2))
    edges, colour = np.linspace(0, len(picture), GRID + 1).astype(int), picture.mean(axis=(0, 1)).round()
    painted = np.repeat(picture[None], len(cells), axis=0)
    for copy, (row, column) in zip(painted, cells, strict=True):
        copy[edges[row] : edges[row + 1], edges[column] : edges[column + 1]] = colour
    scores = _scores(classifier, [Features(image[None], text) for image in encode_frames(classifier.backend, painted)])
    return [
        Region(row, column, without, _log_odds(score) - _log_odds(without))
        for (row, column), without in zip(cells, scores, strict=True)
    ]


def _scores(classifier: Classifier, memes: Sequence[Features]) -> list[float]:
    main = len(main_outputs(classifier.outputs))
    return [float(scores[:, :main].max()) for scores in score_views(classifier.backend, memes)]


def _log_odds(score: float) -> float:
    score = min(max(score, _SCORE_MARGIN), 1 - _SCORE_MARGIN)
    return math.log(score / (1 - score))
