"""A variant's three engines as a backend."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Floats, Integers, Pixels, Tokens
from hcedge.backends import gpu_workers
from hcedge.backends.trt.engines import Engine
from hcedge.backends.trt.gpu import Gpu
from hcedge.backends.trt.runner import Runner
from hcedge.host.forks import refuse_forked
from hcedge.inference.towers import text_inputs

_Batch = Mapping[str, NDArray[Any]]

_OUTPUTS = {"image": "features", "text": "features", "head": "scores"}
_SHORT_LENGTHS = (24, 48)


class TensorRtBackend:
    """Takes over `gpu`. Calls from several threads take turns, because a TensorRT context is not thread-safe."""

    def __init__(self, gpu: Gpu, engines: Mapping[str, Engine]) -> None:
        self._gpu, self._lock, self._process = gpu, threading.Lock(), os.getpid()
        library = engines["head"].library
        self.hardware, self.workers = f"{gpu.name}, {library.name}", gpu_workers()
        self._max_batch, context = engines["text"].profile["token_ids"][-1]
        self._lengths = [*(length for length in _SHORT_LENGTHS if length < context), context]
        self._runners: dict[str, Runner] = {}
        runtime: list[Any] = []
        self._release = weakref.finalize(self, _release, gpu, self._runners, runtime, self._process)
        self._release.atexit = False
        try:
            with gpu.current():
                for engine in engines.values():
                    engine.plan()  # every build comes first, while no engine takes up memory
                runtime.append(library.trt.Runtime(library.logger))
                for name, engine in engines.items():
                    self._runners[name] = Runner(gpu, runtime[0], engine, _OUTPUTS[name])
        except BaseException:
            self._release()
            raise

    def single_threaded(self) -> "TensorRtBackend":
        return self

    def encode(self, pixels: Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
        captions, places = self._caption_batches(windows)
        image, text = self._run(image=self._batches(pixels=pixels), text=captions)
        return image, text[places]

    def encode_frames(self, pixels: Pixels) -> Floats:
        return self._run(image=self._batches(pixels=pixels))[0]

    def encode_windows(self, windows: Sequence[Tokens]) -> Floats:
        captions, places = self._caption_batches(windows)
        return self._run(text=captions)[0][places]

    def score(self, image_features: Floats, text_features: Floats) -> Floats:
        return self._run(head=self._batches(image_features=image_features, text_features=text_features))[0]

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._release()

    def _batches(self, **arrays: NDArray[Any]) -> list[_Batch]:
        starts = range(0, len(next(iter(arrays.values()))), self._max_batch)
        return [{name: array[i : i + self._max_batch] for name, array in arrays.items()} for i in starts]

    def _caption_batches(self, windows: Sequence[Tokens]) -> tuple[list[_Batch], Integers]:
        """Batches of like length, each padded to one of a few lengths, and where each window went."""
        order = np.argsort([len(window) for window in windows], kind="stable")
        groups = ([windows[row] for row in batch["rows"]] for batch in self._batches(rows=order))
        padded = [text_inputs(group, min(n for n in self._lengths if n >= len(group[-1]))) for group in groups]
        return list(padded), order.argsort()

    def _run(self, **work: Sequence[_Batch]) -> list[Floats]:
        refuse_forked(self._process)
        with self._lock:
            if not self._release.alive:
                raise ValueError("this classifier is closed")
            with self._gpu.current():
                return self._run_in_rounds(work)

    def _run_in_rounds(self, work: Mapping[str, Sequence[_Batch]]) -> list[Floats]:
        """Each engine's results. In every round all are started before any is awaited, so they run side by side."""
        results: dict[str, list[Floats]] = {name: [] for name in work}
        try:
            for turn in range(max(map(len, work.values()))):
                started = {name: self._runners[name].submit(b[turn]) for name, b in work.items() if turn < len(b)}
                for name, rows in started.items():
                    results[name].append(self._runners[name].collect(rows))
        except BaseException:
            for name in work:  # the next call must not write to buffers that are still in flight
                self._runners[name].wait()
            raise
        return [np.concatenate(parts) for parts in results.values()]


def _release(gpu: Gpu, runners: dict[str, Runner], runtime: list[Any], process: int) -> None:
    if process == os.getpid():
        with gpu.current():
            for runner in runners.values():
                runner.close()
            runtime.clear()
        gpu.close()
