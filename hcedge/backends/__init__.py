"""Running named graphs on a device. A backend knows nothing of memes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from hcedge.backends.padding import Batch as Batch
from hcedge.backends.padding import PaddedBatch as PaddedBatch
from hcedge.bundle.graphs import Signature

CLOSED = "this classifier is closed"


@dataclass(frozen=True)
class EngineOptions:
    """How much of a GPU's memory a classifier may use."""

    max_batch: int | None = None
    """The most rows in one run. Larger batches are split. By default it follows the GPU's memory, from 8 to 128."""
    workspace_megabytes: int = 1024
    """The scratch memory that TensorRT's kernels may use."""

    def __post_init__(self) -> None:
        if self.workspace_megabytes < 1 or (self.max_batch is not None and self.max_batch < 1):
            raise ValueError("max_batch and workspace_megabytes must be at least 1")


class Backend(Protocol):
    """Named graphs that are loaded on a device. It is safe to call from several threads."""

    hardware: str
    """The processor and the engine, in words."""
    workers: int
    """How many cores may work for it at once. With a GPU, they decode."""
    signatures: Mapping[str, Signature]
    max_batch: int | None
    """The most rows in one run on a GPU, which takes bucketed shapes only. It is None where any shape will do."""

    def submit(self, name: str, batch: PaddedBatch) -> Callable[[], Batch]:
        """Copy a batch and start a graph on it. Calling the result waits for the outputs.

        A GPU returns as soon as it has the copy, and a CPU may do all the work first. `run_rows` makes the batches.
        """

    def single_threaded(self) -> "Backend":
        """Return a backend for the same graphs that computes on the caller's thread and leaves other cores free."""
        return self

    def close(self) -> None:
        """Free the graphs' memory, if this backend owns any."""
        return
