"""Limiting the CPU threads of a workstation command."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hcedge.host.machine import limited_cores


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    """Inside the block, PyTorch, ONNX Runtime and the decoders use at most `count` threads. None changes nothing."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(count or earlier)
    try:
        with limited_cores(count):
            yield
    finally:
        torch.set_num_threads(earlier)
