"""One scorer's results on a list of memes, held as arrays for metrics and the gate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import tee

import numpy as np

from hcedge.arrays import Flags, Floats
from hcedge.manifests import Meme
from hcedge.progress import progress
from hcedge.scoring import Scorer, Trace


@dataclass(frozen=True)
class Failure:
    id: str | int
    error: str


@dataclass(frozen=True)
class Run:
    variant: str
    ids: list[str | int]
    scores: Floats
    """[rows, outputs], with NaN where a row failed."""
    errors: dict[int, str]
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
        return [Failure(self.ids[row], error) for row, error in self.errors.items()]

    def with_captions(self, memes: Iterable[Meme]) -> list[Meme]:
        """The memes with their missing captions as this run read them, so that another gets the same input."""
        return [m if m.caption is not None else replace(m, caption=self.captions.get(i)) for i, m in enumerate(memes)]


def trace_memes(scorer: Scorer, memes: Iterable[Meme], total: int) -> Iterator[tuple[Meme, Trace]]:
    """Each meme with its result, behind a progress bar."""
    ahead, behind = tee(memes)
    traces = scorer.trace_many((meme.image, meme.caption) for meme in ahead)
    return zip(behind, progress(traces, scorer.variant, total=total), strict=True)


def run_memes(scorer: Scorer, memes: Iterable[Meme], total: int, *, keep_features: bool = False) -> Run:
    run = Run(scorer.variant, [], np.full((total, len(scorer.outputs)), np.nan), {})
    for row, (meme, trace) in enumerate(trace_memes(scorer, memes, total)):
        run.ids.append(meme.id)
        if trace.prediction.error is not None:
            run.errors[row] = trace.prediction.error
            continue
        run.scores[row] = list(trace.prediction.scores.values())
        if trace.prediction.text is not None:
            run.captions[row] = trace.prediction.text
        if keep_features and trace.features:
            for tower, features in (("image", trace.features.image), ("text", trace.features.text)):
                if tower not in run.features:
                    run.features[tower] = np.zeros((total, features.shape[1]), np.float32)
                run.features[tower][row] = features[0]
    return run
