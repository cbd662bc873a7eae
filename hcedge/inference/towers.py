"""Running the two towers and the head on a backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import Backend
from hcedge.backends.batching import Rows, run_rows
from hcedge.inputs.preprocessing import Views


@dataclass(frozen=True)
class Features:
    """One meme's pooled features."""

    image: Floats  # [frames, image width]
    text: Floats  # [windows, text width]


def text_rows(windows: Sequence[Tokens]) -> Rows:
    return {
        "token_ids": [np.array(window, np.int32) for window in windows],
        "lengths": [np.int32(len(window)) for window in windows],
    }


def encode(backend: Backend, frames: Sequence[Pixels] | Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
    """Return the pooled features of frames and of caption windows, which need not be equally many."""
    results = run_rows(backend, image={"pixels": frames}, text=text_rows(windows))
    return np.array(results["image"]["features"]), np.array(results["text"]["features"])


def encode_frames(backend: Backend, frames: Sequence[Pixels] | Pixels) -> Floats:
    return np.array(run_rows(backend, image={"pixels": frames})["image"]["features"])


def encode_windows(backend: Backend, windows: Sequence[Tokens]) -> Floats:
    return np.array(run_rows(backend, text=text_rows(windows))["text"]["features"])


def score_pairs(backend: Backend, image: Floats, text: Floats) -> Floats:
    """Return the scores [pairs, outputs] of features that are paired row by row."""
    return np.array(run_rows(backend, head={"image_features": image, "text_features": text})["head"]["scores"])


def encode_views(backend: Backend, memes: Sequence[Views]) -> list[Features]:
    image, text = encode(
        backend,
        [frame for views in memes for frame in views.pixels],
        [window for views in memes for window in views.windows],
    )
    frames = _split(image, [len(views.pixels) for views in memes])
    windows = _split(text, [len(views.windows) for views in memes])
    return list(map(Features, frames, windows))


def pair_views(memes: Sequence[Features]) -> tuple[Floats, Floats, list[int]]:
    """The image and text features of every view, frame major, and how many views each meme has."""
    image = np.concatenate([np.repeat(meme.image, len(meme.text), axis=0) for meme in memes])
    text = np.concatenate([np.tile(meme.text, (len(meme.image), 1)) for meme in memes])
    return image, text, [len(meme.image) * len(meme.text) for meme in memes]


def score_views(backend: Backend, memes: Sequence[Features]) -> list[Floats]:
    """Each meme's scores [views, outputs]."""
    if not memes:
        return []
    image, text, counts = pair_views(memes)
    return _split(score_pairs(backend, image, text), counts)


def _split(rows: Floats, counts: Sequence[int]) -> list[Floats]:
    return np.split(rows, np.cumsum(counts[:-1], dtype=int))
