"""Giving a replaced model's memory back to the operating system."""

import ctypes
import gc
import platform


def release_freed_memory() -> None:
    """glibc keeps freed memory in a pool for each thread, so without this every reload would grow the process."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
