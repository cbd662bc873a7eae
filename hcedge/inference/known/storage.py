"""Opening the SQLite file of known memes safely, beside other threads and processes, crashes and restored backups.

Every operation opens the file afresh. No connection then outlives a fork, and a file that was replaced is noticed at
once. Writes go through a write-ahead log, so readers wait for no writer. Each write ends by emptying the log, so at
rest the file is complete by itself, and can be copied or mounted read-only.
"""

import os
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from hcedge.errors import KnownError
from hcedge.host.forks import no_forks
from hcedge.host.progress import log

OWNER_ONLY = 0o600

_BUSY_SECONDS = 30
_RETRY_SECONDS = 0.02
_CHECKPOINT_MILLISECONDS = 250  # A reader that takes longer leaves the log to the next writer, or to its own end.
_STAMP = "hcedge stamp "
_CHUNK_BYTES = 1 << 20


@contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """Open an existing file. SQLite's errors inside the block become `KnownError`."""
    wal = _beside(path, "-wal")
    try:
        # SQLite tracks its file locks in memory, so a child forked in mid-transaction could not lock the file.
        with no_forks():
            if _is_foreign(wal, path):
                _set_aside(wal, path)
            # Without a log, a process that may not write cannot create the files through which SQLite shares one.
            is_frozen = not all(os.access(part, os.W_OK) for part in (path, wal.parent)) and not wal.exists()
            with _open(path, immutable=is_frozen) as database:
                yield database
    except sqlite3.Error as error:
        cause = error if path.exists() else "it does not exist"
        raise KnownError(f"cannot use {path} as the file of known memes: {cause}") from error


@contextmanager
def writing(database: sqlite3.Connection) -> Iterator[None]:
    """Hold a write transaction. Once the block has ended without an error, what it wrote is on the disk."""
    use_log(database)
    database.execute("PRAGMA synchronous = FULL")
    database.execute("PRAGMA secure_delete = ON")  # A forgotten caption must not linger in a free page.
    database.execute("BEGIN IMMEDIATE")
    yield
    database.commit()
    database.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_MILLISECONDS}")
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def stamp(database: sqlite3.Connection) -> str:
    """Return the random name of the file's present state. A file of format 1 has only the name of the file."""
    if database.execute("PRAGMA user_version").fetchone()[0] == 1:
        return _STAMP + str(database.execute("SELECT max(uuid) FROM space").fetchone()[0])
    return str(database.execute("SELECT max(stamp) FROM head").fetchone()[0])


def renew_stamp(database: sqlite3.Connection, earlier: str) -> None:
    """Name a new state. The log then holds both names, which ties it to this copy of the file."""
    database.execute(
        "REPLACE INTO head (rowid, stamp, earlier) VALUES (1, ?, ?)", (_STAMP + secrets.token_hex(16), earlier)
    )


def reserve(path: Path) -> None:
    """Create an empty file. An existing one is not opened, since closing it would drop this process's locks on it."""
    try:
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, OWNER_ONLY))
    except OSError as error:
        raise KnownError(f"cannot create the file of known memes {path}: {error.strerror}") from error


def mark_as_used(path: Path) -> None:
    """Leave a marker that outlives the file, so that no process takes a lost file for one that was never made."""
    with suppress(KnownError):  # Nothing can create an empty file in a read-only folder either.
        reserve(_marker(path))


def is_new(path: Path) -> bool:
    """Whether there is no file yet. One that was there and is now gone or empty is an error."""
    was_used = _marker(path).exists()
    if path.exists() and path.stat().st_size:
        return False
    if was_used:
        raise KnownError(
            f"{path} has been deleted or emptied, and a new file of known memes would let every blocked meme pass",
            remedy=f"Restore it from a backup, or delete {_marker(path)} to start afresh",
        )
    return True


def _marker(path: Path) -> Path:
    return path.with_name(f".{path.name}.used")


def _beside(path: Path, suffix: str) -> Path:
    return Path(os.path.realpath(path) + suffix)


def _open(path: Path, *, immutable: bool) -> "closing[sqlite3.Connection]":
    address = f"{path.absolute().as_uri()}?{'mode=ro&immutable=1' if immutable else 'mode=rw'}"
    return closing(sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True))


def use_log(database: sqlite3.Connection) -> None:
    """Waiting inside SQLite for a reader to leave would shut out every new reader, so the waiting is done here."""
    deadline = time.monotonic() + _BUSY_SECONDS
    database.execute("PRAGMA busy_timeout = 0")
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)
    database.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS}")


def _is_foreign(wal: Path, path: Path) -> bool:
    """Whether the log was written for another copy of the file. SQLite would apply it, and ruin a restored backup."""
    with suppress(OSError, sqlite3.Error):  # There is no log, or it is being copied into the file at this moment.
        if (before := wal.stat()).st_size:
            own = _stamp_without_log(path)
            if _holds(wal, own) or not _holds(wal, _STAMP):
                return False
            after = wal.stat()  # What was read proves nothing if a writer has been at work meanwhile.
            is_same = (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
            return is_same and _stamp_without_log(path) == own
    return False


def _stamp_without_log(path: Path) -> str:
    with _open(path, immutable=True) as database:
        return stamp(database)


def _holds(wal: Path, text: str) -> bool:
    wanted, chunk = text.encode(), b""
    with wal.open("rb") as file:
        while more := file.read(_CHUNK_BYTES):
            if wanted in (chunk := chunk[-len(wanted) :] + more):
                return True
    return False


def _set_aside(wal: Path, path: Path) -> None:
    from filelock import FileLock  # It takes 0.1 s to import.

    try:
        with FileLock(path.with_name(f".{path.name}.lock")):
            if _is_foreign(wal, path):
                _beside(path, "-shm").unlink(missing_ok=True)
                wal.replace(aside := _beside(path, "-wal.stale"))
                log.warning("%s was left by another copy of the file of known memes, so it is now %s", wal, aside)
    except OSError as error:
        raise KnownError(f"{wal} was left by another copy of the file of known memes", remedy="Delete it") from error
