"""Running the two towers and the head on a backend."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import Backend
from hcedge.backends.batching import Rows, start_rows
from hcedge.inputs.preprocessing import PreparedMeme


@dataclass(frozen=True)
class Features:
    """One meme's pooled features."""

    image: Floats  # [frames, image width]
    text: Floats  # [windows, text width]


def text_rows(windows: Sequence[Tokens]) -> Rows:
    return {
        "token_ids": [np.array(window, np.int32) for window in windows],
        "lengths": np.fromiter(map(len, windows), np.int32),
    }


def start_frames(backend: Backend, frames: Sequence[Pixels] | Pixels) -> Callable[[], Floats]:
    """Start the image tower, and return a function that waits for its features. A CPU computes them at once."""
    return _start(backend, "image", {"pixels": frames}, "features")


def start_windows(backend: Backend, windows: Sequence[Tokens]) -> Callable[[], Floats]:
    return _start(backend, "text", text_rows(windows), "features")


def encode_frames(backend: Backend, frames: Sequence[Pixels] | Pixels) -> Floats:
    return start_frames(backend, frames)()


def encode_windows(backend: Backend, windows: Sequence[Tokens]) -> Floats:
    return start_windows(backend, windows)()


def encode(backend: Backend, frames: Sequence[Pixels] | Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
    """Return the pooled features of frames and of caption windows, which need not be equally many."""
    image, text = start_frames(backend, frames), start_windows(backend, windows)
    return image(), text()


def score_pairs(backend: Backend, image: Floats, text: Floats) -> Floats:
    """Return the scores [pairs, outputs] of features that are paired row by row."""
    return _start_head(backend, image, text)()


def start_encoding(backend: Backend, memes: Sequence[PreparedMeme]) -> Callable[[], list[Features]]:
    """Start both towers, and return a function that waits for each meme's features."""
    image = start_frames(backend, [meme.pixels[row] for meme in memes for row in range(len(meme.pixels))])
    text = start_windows(backend, [window for meme in memes for window in meme.windows])

    def features() -> list[Features]:
        frames = _split(image(), [len(meme.pixels) for meme in memes])
        return list(map(Features, frames, _split(text(), [len(meme.windows) for meme in memes])))

    return features


def start_scoring(backend: Backend, memes: Sequence[Features]) -> Callable[[], list[Floats]]:
    """Start the head, and return a function that waits for each meme's scores [views, outputs]."""
    image, text, counts = pair_views(memes)
    scores = _start_head(backend, image, text)
    return lambda: _split(scores(), counts)


def encode_views(backend: Backend, memes: Sequence[PreparedMeme]) -> list[Features]:
    return start_encoding(backend, memes)()


def score_views(backend: Backend, memes: Sequence[Features]) -> list[Floats]:
    """Return each meme's scores [views, outputs]."""
    return start_scoring(backend, memes)() if memes else []


def pair_views(memes: Sequence[Features]) -> tuple[Floats, Floats, list[int]]:
    """Return the image and text features of every view, picture by picture, and how many views each meme has."""
    image = [meme.image if len(meme.text) == 1 else np.repeat(meme.image, len(meme.text), axis=0) for meme in memes]
    text = [meme.text if len(meme.image) == 1 else np.tile(meme.text, (len(meme.image), 1)) for meme in memes]
    return np.concatenate(image), np.concatenate(text), list(map(len, image))


def _start_head(backend: Backend, image: Floats, text: Floats) -> Callable[[], Floats]:
    return _start(backend, "head", {"image_features": image, "text_features": text}, "scores")


def _start(backend: Backend, graph: str, rows: Rows, output: str) -> Callable[[], Floats]:
    results = start_rows(backend, **{graph: rows})
    return lambda: np.asarray(results()[graph][output])


def _split(rows: Floats, counts: Sequence[int]) -> list[Floats]:
    return [rows[start:end] for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]
