"""Gating the shortcuts in preprocessing. Gate memes are often too small to trigger them, so copies are enlarged."""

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

# Each shortcut errs most on the smallest images that it applies to. The SIMD resize starts at twice the tower's size,
# and its copies are a little larger so that it still applies after their margins are trimmed.
FAST_RESIZE_SCALE = 2.5
REDUCED_DECODING_SCALE = 2 * OVERSAMPLING

_COPIES = 32
_JPEG_QUALITY = 90


@dataclass(frozen=True)
class LargeCopies:
    """Copies of the gate's memes as large JPEGs, with the reference's scores for them."""

    memes: list[Meme]
    expected: ScoreTable

    @classmethod
    def make(cls, memes: Sequence[Meme], reference: Predictor, scale: float) -> "LargeCopies":
        """Make copies whose shorter side is just over `scale` times the tower's size."""
        copies = [replace(meme, image=_enlarge(meme, reference.preprocessor, scale)) for meme in memes[:_COPIES]]
        return cls(copies, score_memes(reference, copies, len(copies)))

    def mean_difference(self, variant: Predictor) -> float:
        """Return the worst output's mean score difference from the reference. It is NaN if a copy fails."""
        scores = score_memes(variant, self.memes, len(self.memes)).scores
        return float(np.abs(scores - self.expected.scores).mean(axis=0).max())


def _enlarge(meme: Meme, preprocessor: Preprocessor, scale: float) -> bytes:
    """The one pixel more gives an odd side, which a decoder that halves the image must round."""
    frame = next(images.frames(meme.image, preprocessor.limits)).flat.convert("RGB")
    side, data = round(scale * preprocessor.settings.image_size) + 1, io.BytesIO()
    size = (max(side, min(round(side * a / b), 2 * side)) for a, b in (frame.size, frame.size[::-1]))
    frame.resize((next(size), next(size)), Image.Resampling.LANCZOS).save(data, "JPEG", quality=_JPEG_QUALITY)
    return data.getvalue()
