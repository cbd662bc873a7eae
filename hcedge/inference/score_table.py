"""One predictor's results on a list of memes, held as arrays for metrics and the gate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import tee

import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.errors import HcedgeError
from hcedge.host.progress import progress
from hcedge.inference.prediction import FailedPrediction
from hcedge.inference.predictor import Inference, Predictor
from hcedge.manifests import Meme


@dataclass(frozen=True)
class Failure:
    id: str | int
    error: str


@dataclass(frozen=True)
class ScoreTable:
    variant: str
    ids: list[str | int]
    scores: Floats
    """[rows, outputs], with NaN where a row failed."""
    errors: dict[int, HcedgeError]
    """By row."""
    features: dict[str, Floats] = field(default_factory=dict)
    """By tower, the first view's [rows, width]. Empty unless they were asked for."""
    captions: dict[int, str] = field(default_factory=dict)
    """By row, those that OCR read."""

    @property
    def scored(self) -> Flags:
        return ~np.isnan(self.scores[:, 0])

    @property
    def failures(self) -> list[Failure]:
        return [Failure(self.ids[row], str(error)) for row, error in self.errors.items()]

    def with_captions(self, memes: Iterable[Meme]) -> list[Meme]:
        """The memes with their missing captions as this run read them, so that another gets the same input."""
        return [m if m.caption is not None else replace(m, caption=self.captions.get(i)) for i, m in enumerate(memes)]


def infer_memes(predictor: Predictor, memes: Iterable[Meme], total: int) -> Iterator[tuple[Meme, Inference]]:
    """Each meme with its result, behind a progress bar."""
    ahead, behind = tee(memes)
    inferences = predictor.infer_many((meme.image, meme.caption) for meme in ahead)
    return zip(behind, progress(inferences, predictor.variant, total=total), strict=True)


def score_memes(predictor: Predictor, memes: Iterable[Meme], total: int, *, keep_features: bool = False) -> ScoreTable:
    run = ScoreTable(predictor.variant, [], np.full((total, len(predictor.outputs)), np.nan), {})
    for row, (meme, inference) in enumerate(infer_memes(predictor, memes, total)):
        run.ids.append(meme.id)
        if isinstance(inference.prediction, FailedPrediction):
            run.errors[row] = inference.prediction.cause
            continue
        run.scores[row] = list(inference.prediction.scores.values())
        if inference.prediction.text is not None:
            run.captions[row] = inference.prediction.text
        if keep_features and inference.features:
            for tower, features in (("image", inference.features.image), ("text", inference.features.text)):
                if tower not in run.features:
                    run.features[tower] = np.zeros((total, features.shape[1]), np.float32)
                run.features[tower][row] = features[0]
    return run
