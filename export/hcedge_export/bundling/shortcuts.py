"""Gating reduced JPEG decoding. Most gate memes are too small to trigger it, so it is tried on enlarged copies."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import ScoreTable, score_memes
from hcedge.inputs import images
from hcedge.inputs.preprocessing import OVERSAMPLING, Preprocessor
from hcedge.manifests import Meme

_COPIES = 32
_JPEG_QUALITY = 90


@dataclass(frozen=True)
class LargeCopies:
    """Copies of the gate's memes as large JPEGs, with the reference's scores for them."""

    memes: list[Meme]
    expected: ScoreTable

    @classmethod
    def make(cls, memes: Sequence[Meme], reference: Predictor) -> "LargeCopies":
        copies = [replace(meme, image=_enlarge(meme, reference.preprocessor)) for meme in memes[:_COPIES]]
        return cls(copies, score_memes(reference, copies, len(copies)))

    def mean_difference(self, variant: Predictor) -> float:
        """Return the worst output's mean score difference from the reference. It is NaN if a copy fails."""
        scores = score_memes(variant, self.memes, len(self.memes)).scores
        return float(np.abs(scores - self.expected.scores).mean(axis=0).max())


def _enlarge(meme: Meme, preprocessor: Preprocessor) -> bytes:
    """Make the hardest case: the smallest JPEG that is halved, with an odd side that the decoder must round."""
    frame = next(images.frames(meme.image, preprocessor.limits))[1].convert("RGB")
    side, data = 2 * OVERSAMPLING * preprocessor.settings.image_size + 1, io.BytesIO()
    size = (max(side, min(round(side * a / b), 2 * side)) for a, b in (frame.size, frame.size[::-1]))
    frame.resize((next(size), next(size)), Image.Resampling.LANCZOS).save(data, "JPEG", quality=_JPEG_QUALITY)
    return data.getvalue()
