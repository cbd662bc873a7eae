"""What runs the towers and the head."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hcedge.arrays import Floats, Integers, Pixels, Tokens
from hcedge.errors import DeviceError
from hcedge.host.machine import usable_cores


@dataclass(frozen=True)
class EngineOptions:
    """How TensorRT engines are built. The defaults are meant for an 8 GB Orin Nano."""

    max_batch: int = 8
    """The most rows that one run takes. Larger batches are split."""
    workspace_megabytes: int = 1024

    def __post_init__(self) -> None:
        if min(self.max_batch, self.workspace_megabytes) < 1:
            raise ValueError("max_batch and workspace_megabytes must be at least 1")


class Backend(Protocol):
    """A model on a device. Safe to call from several threads."""

    @property
    def hardware(self) -> str:
        """The processor and the engine, in words."""

    @property
    def workers(self) -> int:
        """How many batches are worth working on at once, each on a thread of its own."""

    def single_threaded(self) -> "Backend":
        """The same model for one of many threads: it leaves the other cores to them."""

    def encode(self, pixels: Pixels, windows: Sequence[Tokens]) -> tuple[Floats, Floats]:
        """Pooled features of frames and of caption windows, which need not be equally many. Both may run at once."""

    def encode_frames(self, pixels: Pixels) -> Floats: ...

    def encode_windows(self, windows: Sequence[Tokens]) -> Floats: ...

    def score(self, image_features: Floats, text_features: Floats) -> Floats:
        """Scores [pairs, outputs] of features paired row by row."""

    def close(self) -> None:
        """Free the model's memory."""


def gpu_workers() -> int:
    """A GPU's workers are there to decode, which is the slower part."""
    return min(usable_cores(), 8)


def text_inputs(windows: Sequence[Tokens], length: int | None = None) -> dict[str, Integers]:
    """The text tower's inputs. Attention is causal, so the padding on the right changes nothing before it."""
    lengths = np.array([len(window) for window in windows], np.int32)
    ids = np.zeros((len(windows), length or lengths.max()), np.int32)
    for row, window in zip(ids, windows, strict=True):
        row[: len(window)] = window
    return {"token_ids": ids, "lengths": lengths}


def refuse_forked(process: int) -> None:
    if process != os.getpid():
        raise DeviceError(
            "CUDA does not survive a fork: create the Classifier in each worker (with gunicorn, turn off preload_app)"
        )
