"""A variant's three engines as a backend."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import refuse_forked, text_inputs
from hcedge.backends.trt.engines import Engine
from hcedge.backends.trt.gpu import Gpu
from hcedge.backends.trt.runner import Runner

_Batch = Mapping[str, NDArray[Any]]

_OUTPUTS = {"image": "features", "text": "features", "head": "scores"}
_SHORT_LENGTHS = (24, 48)


class TensorRtBackend:
    """Takes over `gpu`. Calls from several threads take turns, because a TensorRT context is not thread-safe."""

    def __init__(self, gpu: Gpu, engines: Mapping[str, Engine]) -> None:
        self._gpu, self._lock, self._process = gpu, threading.Lock(), os.getpid()
        library = engines["head"].library
        self.hardware = f"{gpu.name}, {library.name}"
        context = engines["text"].profile["token_ids"][-1][1]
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

    def encode(self, pixels: Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
        order = np.argsort([len(window) for window in windows], kind="stable")
        with self._turn():
            step = self._runners["image"].max_batch
            frames = [{"pixels": pixels[i : i + step]} for i in range(0, len(pixels), step)]
            captions = [self._padded([windows[j] for j in order[i : i + step]]) for i in range(0, len(order), step)]
            image, text = self._run({"image": frames, "text": captions})
        return image, text[order.argsort()]

    def score(self, image_features: Floats, text_features: Floats) -> Floats:
        with self._turn():
            step = self._runners["head"].max_batch
            batches = [
                {"image_features": image_features[i : i + step], "text_features": text_features[i : i + step]}
                for i in range(0, len(image_features), step)
            ]
            return self._run({"head": batches})[0]

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        refuse_forked(self._process)
        with self._lock:
            if not self._release.alive:
                raise ValueError("this classifier is closed")
            with self._gpu.current():
                yield

    def _padded(self, windows: Sequence[Tokens]) -> _Batch:
        return text_inputs(windows, next(length for length in self._lengths if length >= len(windows[-1])))

    def _run(self, work: Mapping[str, Sequence[_Batch]]) -> list[Floats]:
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
