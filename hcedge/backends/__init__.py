"""Running named graphs on a device. A backend knows nothing of memes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from hcedge.arrays import Array
from hcedge.bundle.graphs import Signature
from hcedge.host.machine import usable_cores

Batch = Mapping[str, Array]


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
    """Named graphs that are loaded on a device. It is safe to call from several threads."""

    hardware: str
    """The processor and the engine, in words."""
    workers: int
    """How many batches are worth working on at once, each on a thread of its own."""
    signatures: Mapping[str, Signature]
    max_batch: int | None
    """The most rows in one run on a GPU, which takes bucketed shapes only. It is None where any shape will do."""

    def run(self, batches: Mapping[str, Batch]) -> Mapping[str, Batch]:
        """Run each named graph on its batch, side by side if the device can. `batching.run_rows` makes the batches."""

    def single_threaded(self) -> "Backend":
        """Return a backend for the same graphs that computes on the caller's thread and leaves other cores free."""
        return self

    def close(self) -> None:
        """Free the graphs' memory."""


def gpu_workers() -> int:
    """A GPU's workers are there to decode, which is the slower part."""
    return min(usable_cores(), 8)
