"""Shared memory through which decoders hand pictures to the main process, with no copy on its side."""

import math
import mmap
import os
import weakref

import numpy as np

from hcedge.arrays import Pixels

_PICTURES_PER_SLOT = 2  # Most memes have one, and a picture that is found inside a screenshot makes two.


class Slots:
    """Room for one meme's pictures in each slot. Only the parts that have been used take up memory.

    The memory is an anonymous file, so it leaves nothing behind and a container's small /dev/shm does not limit it.
    A system without such files has no slots.
    """

    def __init__(self, count: int, size: int) -> None:
        self.shape = (count, _PICTURES_PER_SLOT, size, size, 3)
        self.descriptor = os.memfd_create("hcedge") if count and hasattr(os, "memfd_create") else None
        if self.descriptor is not None:
            weakref.finalize(self, os.close, self.descriptor)
            os.ftruncate(self.descriptor, math.prod(self.shape))
        self.pixels = map_slots(self.descriptor, self.shape)
        self._bytes, self._slot_bytes = self.pixels.ravel().data, math.prod(self.shape[1:])
        self._free = list(range(len(self.pixels)))

    def take(self) -> int | None:
        """Return a free slot, or None. Pictures without a slot are copied through the decoder's connection."""
        try:
            return self._free.pop()
        except IndexError:
            return None

    def write(self, slot: int, data: bytes) -> bool:
        """Put bytes at the start of a slot. Returns False if they do not fit."""
        if fits := len(data) <= self._slot_bytes:
            self._bytes[slot * self._slot_bytes : slot * self._slot_bytes + len(data)] = data
        return fits

    def give_back(self, slot: int | None) -> None:
        if slot is not None:
            self._free.append(slot)


def map_slots(descriptor: int | None, shape: tuple[int, ...]) -> Pixels:
    if descriptor is None:
        return np.empty((0, *shape[1:]), np.uint8)
    return np.frombuffer(mmap.mmap(descriptor, math.prod(shape)), np.uint8).reshape(shape)
