"""One predictor's results on a list of memes, held as arrays for metrics and the gate."""

from collections.abc import Callable, Iterable, Iterator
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
    """The scores as [rows, outputs], with NaN where a row failed."""
    errors: dict[int, HcedgeError]
    """Why each row that failed did so."""
    features: dict[str, Floats] = field(default_factory=dict)
    """Each tower's features of the first view, as [rows, width]. This is empty unless they were asked for."""
    captions: dict[int, str] = field(default_factory=dict)
    """The captions that OCR read, by row."""

    @property
    def scored(self) -> Flags:
        return ~np.isnan(self.scores[:, 0])

    @property
    def failures(self) -> list[Failure]:
        return [Failure(self.ids[row], str(error)) for row, error in self.errors.items()]

    def with_captions(self, memes: Iterable[Meme]) -> list[Meme]:
        """Fill in missing captions as OCR read them here, so that another predictor gets the same input."""
        return [m if m.caption is not None else replace(m, caption=self.captions.get(i)) for i, m in enumerate(memes)]


def infer_memes(predictor: Predictor, memes: Iterable[Meme], total: int) -> Iterator[tuple[Meme, Inference]]:
    """Yield each meme with its result, and show a progress bar."""
    ahead, behind = tee(memes)
    inferences = predictor.infer_many((meme.image, meme.caption) for meme in ahead)
    return zip(behind, progress(inferences, predictor.variant, total=total), strict=True)


def score_memes(
    predictor: Predictor,
    memes: Iterable[Meme],
    total: int,
    *,
    keep_features: bool = False,
    observe: Callable[[Inference], None] | None = None,
) -> ScoreTable:
    """Score the memes into a table. `observe` sees each meme's result in order, including those that failed."""
    table = ScoreTable(predictor.variant, [], np.full((total, len(predictor.outputs)), np.nan), {})
    for row, (meme, inference) in enumerate(infer_memes(predictor, memes, total)):
        table.ids.append(meme.id)
        if observe:
            observe(inference)
        if isinstance(inference.prediction, FailedPrediction):
            table.errors[row] = inference.prediction.cause
            continue
        table.scores[row] = list(inference.prediction.scores.values())
        if inference.prediction.text is not None:
            table.captions[row] = inference.prediction.text
        if keep_features and inference.features:
            for tower, features in inference.features.first_view.items():
                if tower not in table.features:
                    table.features[tower] = np.zeros((total, len(features)), np.float32)
                table.features[tower][row] = features
    return table
