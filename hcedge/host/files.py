"""Writing a file so that it appears whole or not at all, and clearing away what killed runs left."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hcedge.errors import HcedgeError

_TAG_DIGITS = 8


class BusyError(HcedgeError):
    """Another run is writing the same output."""


def check_free(path: Path, *, overwrite: bool) -> None:
    """Refuse a path that cannot or may not be written. Call it before the long work."""
    if not path.parent.is_dir():
        raise HcedgeError(f"there is no folder {path.parent} to write {path.name} in")
    if path.exists() and not path.is_file():
        raise HcedgeError(f"{path} is not a regular file: choose another name")
    if path.exists() and not overwrite:
        raise HcedgeError(f"{path} exists: choose another name, or pass --overwrite")


def write_whole(path: Path, data: bytes) -> None:
    with whole_file(path) as file:
        file.write(data)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Provide a file to fill, which becomes `path` if the block ends without an error."""
    with partial_path(path) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the right to write `path`, or raise `BusyError`. The system takes it back from a process that is killed."""
    from filelock import FileLock, Timeout  # It takes 0.1 s to import, and `hcedge --help` loads this module.

    lock_path = path.with_name(f".{path.name.lstrip('.')}.lock")
    try:
        held = FileLock(lock_path, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise BusyError(f"another run is writing {path}: wait for it to end, or choose another name") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove an open file.
                lock_path.unlink()


@contextmanager
def partial_path(destination: Path) -> Iterator[Path]:
    """Provide an unused hidden name beside `destination`, and remove whatever has that name when the block ends.

    The name is locked while it is in use. So a partial file or folder that is not locked was left by a killed run, and
    the next run for the same destination removes it.
    """
    pattern = f".{glob.escape(destination.name)}.{'[0-9a-f]' * _TAG_DIGITS}.partial"
    for abandoned in list(destination.parent.glob(pattern)):
        with suppress(BusyError, OSError), exclusive(abandoned):
            _clear(abandoned, destination)
    partial = destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:_TAG_DIGITS]}.partial")
    with exclusive(partial):
        try:
            yield partial
        finally:
            _clear(partial, destination)


def set_aside_path(partial: Path) -> Path:
    """Return where an earlier folder waits during the moment in which `partial` takes its place."""
    return partial.with_suffix(".earlier")


def _clear(partial: Path, destination: Path) -> None:
    earlier = set_aside_path(partial)
    if earlier.exists() and not destination.exists():
        earlier.rename(destination)
    shutil.rmtree(earlier, ignore_errors=True)
    if partial.is_dir():
        shutil.rmtree(partial, ignore_errors=True)
    else:
        partial.unlink(missing_ok=True)
