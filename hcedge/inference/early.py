"""Starting one tower of a lone call while the other tower's input is still being prepared."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import Backend
from hcedge.inference.towers import Features, start_frames, start_windows
from hcedge.inputs.preprocessing import PreparedMeme

_Rows = TypeVar("_Rows")


class EarlyStart:
    """The text tower runs while the image is decoded, or the image tower while OCR reads the caption.

    A GPU works in the background by itself. On a CPU the early tower gets one core, on a thread that ends with
    the `with` block. Decoding uses only one core, so another would otherwise be idle. That needs a second
    session of the tower, so `on_cpu` says whether it is worth loading.
    """

    def __init__(self, backend: Backend, *, on_cpu: bool) -> None:
        self._on_cpu = on_cpu and backend.workers > 1
        self._backend, self._helper = backend, ThreadPoolExecutor(1, "hcedge")
        self._image: Callable[[], Floats] | None = None
        self._text: Callable[[], Floats] | None = None
        self._pictures = 0

    def __enter__(self) -> "EarlyStart":
        return self

    def __exit__(self, *_: object) -> None:
        self._helper.shutdown()

    def start_windows(self, windows: Sequence[Tokens]) -> None:
        if len(windows) == 1:  # A long caption is finished sooner on every core.
            self._text = self._start(start_windows, windows)

    def start_pictures(self, pictures: Sequence[Pixels]) -> None:
        """Take the pictures of a frame. Only the first frame starts early."""
        if self._image is None and (started := self._start(start_frames, pictures)):
            self._image, self._pictures = started, len(pictures)

    def features(self, views: PreparedMeme) -> Features:
        """Run whatever has not started, and wait for both towers."""
        text = self._text or start_windows(self._backend, views.windows)
        if self._image is None:
            return Features(start_frames(self._backend, views.pixels)(), text())
        if later := list(views.pixels[self._pictures :]):
            rest = start_frames(self._backend, later)
            return Features(np.concatenate([self._image(), rest()]), text())
        return Features(self._image(), text())

    def _start(
        self, start: Callable[[Backend, _Rows], Callable[[], Floats]], rows: _Rows
    ) -> Callable[[], Floats] | None:
        backend = self._backend
        if backend.max_batch:
            return start(backend, rows)
        if not self._on_cpu:
            return None
        try:
            return self._helper.submit(lambda: start(backend.single_threaded(), rows)()).result
        except RuntimeError:  # No thread can start once the interpreter is closing.
            return None
