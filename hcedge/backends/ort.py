"""ONNX Runtime."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.arrays import Floats, Pixels, Tokens
from hcedge.backends import text_inputs
from hcedge.errors import needs_extra
from hcedge.machine import cpu_name, usable_cores

with needs_extra("cpu", "running a model"):
    import onnxruntime

_PIXELS_PER_RUN = 8 * 224 * 224
_TOKENS_PER_RUN = 256


class CpuBackend:
    """The graphs `image`, `text` and `head` on the CPU provider."""

    def __init__(self, graphs: Mapping[str, Path], threads: int | None = None) -> None:
        self._sessions = {name: open_session(path, threads) for name, path in graphs.items()}

    @property
    def hardware(self) -> str:
        return f"{cpu_name()}, ONNX Runtime {onnxruntime.__version__}"

    def encode(self, pixels: Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
        return self.encode_frames(pixels), self.encode_windows(windows)

    def encode_frames(self, pixels: Pixels) -> Floats:
        step = max(_PIXELS_PER_RUN // pixels[0, ..., 0].size, 1)
        return np.concatenate([self._run("image", pixels=pixels[i : i + step]) for i in range(0, len(pixels), step)])

    def encode_windows(self, windows: Sequence[Tokens]) -> Floats:
        groups = list(_by_length(windows))
        features = np.concatenate([self._run("text", **text_inputs([windows[i] for i in group])) for group in groups])
        return features[np.argsort(np.concatenate(groups))]

    def score(self, image_features: Floats, text_features: Floats) -> Floats:
        return self._run("head", image_features=image_features, text_features=text_features)

    def close(self) -> None:
        self._sessions = {}

    def _run(self, graph: str, **inputs: Any) -> Floats:
        result: Floats = self._sessions[graph].run(None, inputs)[0]
        return result


def open_session(graph: Path, threads: int | None) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 3
    # The sessions take turns. One that went on spinning after its run would take cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])


def _by_length(windows: Sequence[Tokens]) -> Iterator[list[int]]:
    """Indices in groups of like length, so that little work goes into padding."""
    group: list[int] = []
    for index in sorted(range(len(windows)), key=lambda i: len(windows[i])):
        padded = (len(group) + 1) * len(windows[index])
        padding = sum(len(windows[index]) - len(windows[i]) for i in group)
        if group and (padded > _TOKENS_PER_RUN or padding > 16):
            yield group
            group = []
        group.append(index)
    yield group
