"""Private copies of a bundle's files, so that what was verified is what runs.

ONNX Runtime and TensorRT open weights by path and map them into memory, so a write to the bundle would change or kill
a running model. They are given a copy instead, which is checked as it is written and loses its name once it is loaded.
Loading from a buffer would need no disk, but it raises peak memory by half or more, and ONNX Runtime 1.23 lacks it.
"""

import mmap
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from hcedge.bundle.files import CHUNK_BYTES, File
from hcedge.errors import BundleError

_PREFIX = "hcedge-weights-"
_LOCK = ".lock"
_ON_DISK = "/var/tmp"  # On many systems, /tmp is held in memory.
_SECONDS_TO_TAKE_LOCK = 10


class Snapshot:
    """One file of a bundle. The first copy is read from the bundle, and every later copy is read from the first.

    The first copy stays open with no name, so nothing can change it, and forked processes inherit it.
    """

    def __init__(self, file: File, folder: Path) -> None:
        self.file, self._folder = file, folder
        self._descriptor: int | None = None

    def copy_into(self, private: Path) -> Path:
        path = private / self.file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as copy:
            copy.writelines(self._chunks())
        if self._descriptor is None:
            self._descriptor = descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor).atexit = False
        return path

    def _chunks(self) -> Iterator[bytes]:
        if self._descriptor is None:
            yield from self.file.chunks(self._folder)
            return
        # Threads and forks share the descriptor's position, and a mapping does not use it.
        for start in range(0, self.file.size, CHUNK_BYTES):
            size = min(CHUNK_BYTES, self.file.size - start)
            with mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ, offset=start) as chunk:
                yield chunk.read()


@contextmanager
def private_copies(*snapshots: Snapshot) -> Iterator[list[Path]]:
    """Give the paths of checked copies, laid out as in the bundle. The paths are gone when the block ends."""
    root = os.environ.get("TMPDIR") or (_ON_DISK if os.access(_ON_DISK, os.W_OK) else None)
    folder, lock = None, None
    try:
        try:
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
            lock = FileLock(folder / _LOCK, thread_local=False)
            lock.acquire()
            _remove_abandoned(folder)
            paths = [snapshot.copy_into(folder) for snapshot in snapshots]
        except OSError as error:
            megabytes = sum(snapshot.file.size for snapshot in snapshots) / 1e6
            raise BundleError(
                f"cannot write a private copy of {snapshots[-1].file.path} ({megabytes:.0f} MB) in "
                f"{root or 'a temporary folder'}: {error.strerror}. Set TMPDIR to a writable folder that has room"
            ) from error
        yield paths
    finally:
        if lock:
            lock.release()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(own: Path) -> None:
    """Remove the copies of processes that were killed while they loaded. A live process holds its folder's lock."""
    for folder in own.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # A lock that is held raises TimeoutError, which is one of these.
            status = folder.lstat()
            if status.st_uid == own.stat().st_uid and time.time() - status.st_mtime > _SECONDS_TO_TAKE_LOCK:
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)
