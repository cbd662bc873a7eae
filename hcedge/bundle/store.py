"""One checked, read-only copy of each graph and its weights, which all of a user's processes on a machine share.

The engines open weights by path and map them into memory, so a write to the bundle would change or kill a running
model. They are given this copy instead, in a folder that is named by the files' checksums.
"""

import hashlib
import mmap
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from hcedge.bundle.files import CHUNK_BYTES, File
from hcedge.errors import BundleError
from hcedge.host.machine import private_folder

_READ_ONLY = 0o400


class StoredFile:
    """One file of a bundle. The copy is held open, so it outlives both the bundle and a cleaning of the cache."""

    def __init__(self, file: File, folder: Path, neighbours: Iterable[File]) -> None:
        self._file, self._folder = file, folder
        self._key = hashlib.sha256("".join(each.sha256 for each in neighbours).encode()).hexdigest()[:32]
        self._held: BinaryIO | None = None

    def path(self) -> Path:
        """Return the copy's path. The first call checks it against the bundle, and a later one restores it if lost."""
        try:
            store = private_folder("weights")
            path = store / self._key / self._file.path
            while not (self._held and _is_at(self._held, path)):
                self._hold(store, path)
        except OSError as error:
            raise BundleError(
                f"cannot store a copy of {self._file.path} ({self._file.size / 1e6:.0f} MB): {error}",
                remedy="Set HCEDGE_CACHE to a writable folder that has room",
            ) from error
        return path

    def _hold(self, store: Path, path: Path) -> None:
        with FileLock(store.with_suffix(".lock")):
            if is_new := not path.exists():
                _remove_unused(set(store.iterdir()) - {store / self._key})
                _write(path, self._chunks())
            copy = path.open("rb")
            weakref.finalize(self, copy.close).atexit = False
            _lock(copy, shared=True)
        if is_new or (all(copy.read(len(chunk)) == chunk for chunk in self._chunks()) and not copy.read(1)):
            self._held = copy
        else:
            self._file.verify(self._folder)  # The difference may be the bundle's fault.
            path.unlink(missing_ok=True)

    def _chunks(self) -> Iterator[bytes]:
        if self._held is None:
            yield from self._file.chunks(self._folder)
            return
        # Threads and forks share the file's position, and a mapping does not use it.
        with mmap.mmap(self._held.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            yield from (whole[start : start + CHUNK_BYTES] for start in range(0, len(whole), CHUNK_BYTES))


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    """A copy that a crash cuts short fails the next comparison, so it need not be synced to the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("wb") as file:
            file.writelines(chunks)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    path.chmod(_READ_ONLY)


def _remove_unused(folders: Iterable[Path]) -> None:
    """Remove each folder of which no process holds a file, so that the store grows only with the running models."""
    for folder in folders:
        with suppress(OSError):
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb") as file:
                    _lock(file, shared=False)
            shutil.rmtree(folder)


def _lock(file: BinaryIO, *, shared: bool) -> None:
    """Windows needs no lock, because it refuses to remove an open file."""
    if os.name == "posix":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
