"""Running the two towers and the head on a backend."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import Backend
from hcedge.backends.batching import Rows, run_rows


@dataclass(frozen=True)
class Features:
    """One meme's pooled features."""

    image: Floats  # [pictures, image width]
    text: Floats  # [windows, text width]

    @property
    def first_view(self) -> dict[str, Floats]:
        """Each tower's features of the view that stands for the meme, as in `PreparedMeme.first_view`."""
        return {"image": self.image[0], "text": self.text[0]}


def text_rows(windows: Sequence[Tokens]) -> Rows:
    return {
        "token_ids": [np.array(window, np.int32) for window in windows],
        "lengths": np.fromiter(map(len, windows), np.int32),
    }


def encode_frames(backend: Backend, frames: Sequence[Pixels] | Pixels) -> Floats:
    return np.asarray(run_rows(backend, "image", {"pixels": frames})["features"])


def encode_windows(backend: Backend, windows: Sequence[Tokens]) -> Floats:
    return np.asarray(run_rows(backend, "text", text_rows(windows))["features"])


def encode(backend: Backend, frames: Sequence[Pixels] | Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
    """Return the pooled features of pictures and of caption windows, which need not be equally many."""
    return encode_frames(backend, frames), encode_windows(backend, windows)


def score_pairs(backend: Backend, image: Floats, text: Floats) -> Floats:
    """Return the scores [pairs, outputs] of features that are paired row by row."""
    return np.asarray(run_rows(backend, "head", {"image_features": image, "text_features": text})["scores"])


def score_views(backend: Backend, memes: Sequence[Features]) -> list[Floats]:
    """Return each meme's scores [views, outputs]."""
    if not memes:
        return []
    image, text, counts = pair_views(memes)
    return split(score_pairs(backend, image, text), counts)


def pair_views(memes: Sequence[Features]) -> tuple[Floats, Floats, list[int]]:
    """Return the image and text features of every view, picture by picture, and how many views each meme has."""
    image = [meme.image if len(meme.text) == 1 else np.repeat(meme.image, len(meme.text), axis=0) for meme in memes]
    text = [meme.text if len(meme.image) == 1 else np.tile(meme.text, (len(meme.image), 1)) for meme in memes]
    return np.concatenate(image), np.concatenate(text), list(map(len, image))


def split(rows: Floats, counts: Sequence[int]) -> list[Floats]:
    return [rows[start:end] for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]
