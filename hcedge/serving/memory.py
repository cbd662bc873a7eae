"""Keeping a server's memory flat across reloads, under glibc's allocator."""

import ctypes
import gc
import os
import platform

_M_ARENA_MAX = -8  # This is the option's number in glibc's malloc.h.
_ARENAS = 2


def limit_memory_pools() -> None:
    """Make all threads share two pools. With a pool for each thread, every reload's new threads grow the process."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)


def release_freed_memory() -> None:
    """Give a replaced model's memory back to the operating system, which glibc would otherwise keep in its pools."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
