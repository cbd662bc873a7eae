"""The record of moderators' decisions: one SQLite file, which holds features and captions but no images.

Every operation opens the file afresh, which takes about a tenth of a millisecond. No connection then outlives a fork,
and a file that was replaced is noticed at once. The journal is SQLite's default rollback journal and not a write-ahead
log, so that the record stays a single file that can be copied, or mounted read-only.
"""

import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from hcedge.arrays import Floats
from hcedge.bundle.baseline import unit_length
from hcedge.errors import KnownError
from hcedge.inference.known.signature import SKETCH_SHAPE, Caption, Signature

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"hcKM", "big")
_OWNER_ONLY = 0o600
_BUSY_SECONDS = 30
_CODES_PER_READ = 262_144
_PAGE_BYTES = 16_384  # Rows are about 2 KB, which would leave much of a default page empty.
_STORED = np.dtype("<f2")

_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE space (uuid TEXT NOT NULL, backbone TEXT NOT NULL, towers TEXT NOT NULL, common BLOB NOT NULL)",
    """CREATE TABLE decisions (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL,
        label INTEGER NOT NULL CHECK (label IN (0, 1)),
        decided_at TEXT NOT NULL,
        code BLOB NOT NULL,
        caption TEXT NOT NULL,
        caption_read INTEGER NOT NULL,
        features BLOB NOT NULL,
        sketch BLOB CHECK ((sketch IS NULL) = label),
        UNIQUE (id, code)
    )""",
    # This index lets a process read all codes without touching the features, which are fifty times as large.
    "CREATE INDEX codes ON decisions (number, code)",
)

# SQLite tracks its file locks in the process's memory, so a child forked in mid-transaction could never lock the file.
# One transaction runs at a time in a process, and a fork waits for it.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(frozen=True)
class Space:
    """The feature space of a file. It is fixed when the file is created."""

    backbone: str
    towers: str
    """The fingerprint of the towers' weights."""
    common: Floats
    """The direction that all image features share, as a unit vector."""
    uuid: str = ""
    """Tells this file from another one that later takes its path."""


@dataclass(frozen=True)
class Entry:
    """One decision about one meme."""

    id: str
    label: int
    signature: Signature
    sketch: Floats | None = None
    """Only an allowed meme has one."""


class Record:
    """The file, within one transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def space(self) -> Space:
        backbone, towers, common, name = self._one("SELECT backbone, towers, common, uuid FROM space")
        return Space(backbone, towers, unit_length(_decode(common)), name)

    def count(self) -> int:
        return int(self._one("SELECT count(*) FROM decisions")[0])

    def last_number(self) -> int:
        """The number of the latest decision, even if that has been forgotten since."""
        return int(self._one("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")[0])

    def code(self, number: int) -> bytes | None:
        """The code of the decision with this number, if there is one."""
        row = self._database.execute("SELECT code FROM decisions WHERE number = ?", (number,)).fetchone()
        return None if row is None else bytes(row[0])

    def codes_after(self, number: int) -> Iterator[list[tuple[int, bytes]]]:
        """The numbers and codes of later decisions, in chunks."""
        rows = self._database.execute("SELECT number, code FROM decisions INDEXED BY codes WHERE number > ?", (number,))
        while chunk := rows.fetchmany(_CODES_PER_READ):
            yield chunk

    def entries(self, numbers: Sequence[int], width: int) -> list[Entry]:
        """The decisions with these numbers, latest first, without those that have been forgotten."""
        rows = self._database.execute(
            "SELECT id, label, caption, caption_read, features, sketch FROM decisions "
            f"WHERE number IN ({', '.join('?' * len(numbers))}) ORDER BY number DESC",
            numbers,
        )
        entries = []
        for name, label, text, read, features, sketch in rows:
            signature = Signature(_decode(features, width), Caption(text, bool(read)))
            entries.append(Entry(name, label, signature, sketch and _decode(sketch, *SKETCH_SHAPE)))
        return entries

    def add(self, entry: Entry, code: bytes) -> None:
        """Add an entry. It replaces an earlier decision with the same id on the same meme."""
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        caption, features = entry.signature.caption, _encode(entry.signature.features)
        sketch = None if entry.sketch is None else _encode(entry.sketch)
        self._database.execute(
            "INSERT OR REPLACE INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
            (entry.id, entry.label, now, code, caption.text, caption.read, features, sketch),
        )

    def remove(self, name: str) -> bool:
        """Remove every decision with this id, and say whether there was one."""
        return self._database.execute("DELETE FROM decisions WHERE id = ?", (name,)).rowcount > 0

    def _one(self, query: str) -> sqlite3.Row:
        row: sqlite3.Row | None = self._database.execute(query).fetchone()
        if row is None:
            raise sqlite3.DatabaseError("a table is empty")
        return row


def create(path: Path, space: Space) -> bool:
    """Create the file unless it exists, and say whether this call did. Several processes may try at once."""
    _reserve(path)
    if path.stat().st_size:
        return False
    with _connect(path) as database:
        database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        database.execute("BEGIN IMMEDIATE")
        if database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return False
        for statement in _SCHEMA:
            database.execute(statement)
        row = (uuid.uuid4().hex, space.backbone, space.towers, _encode(space.common))
        database.execute("INSERT INTO space VALUES (?, ?, ?, ?)", row)
        database.commit()
    return True


@contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator[Record]:
    """Open the record. Once the block has ended without an error, what it wrote is on the disk."""
    with _connect(path) as database:
        if write:
            database.execute("PRAGMA synchronous = EXTRA")  # FULL does not sync the removal of the journal.
            database.execute("PRAGMA secure_delete = ON")  # A forgotten caption must not linger in a free page.
        database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        _check_format(database, path)
        yield Record(database)
        database.commit()


def snapshot(path: str | os.PathLike[str], destination: str | os.PathLike[str]) -> None:
    """Write a consistent, owner-only copy of a file of known memes, even while other processes write to it."""
    _reserve(Path(destination))
    with _connect(Path(path)) as source, closing(sqlite3.connect(destination)) as copy:
        _check_format(source, Path(path))
        source.backup(copy)


def _encode(values: Floats) -> bytes:
    return values.astype(_STORED).tobytes()


def _decode(data: bytes, *shape: int) -> Floats:
    try:
        return np.frombuffer(data, _STORED).reshape(-1, *shape).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise sqlite3.DatabaseError("an entry is damaged") from error


def _reserve(path: Path) -> None:
    """Create an empty file. An existing one is not opened, since closing it would drop this process's locks on it."""
    try:
        with _lock, suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, _OWNER_ONLY))
    except OSError as error:
        raise KnownError(f"cannot create the file of known memes {path}: {error.strerror}") from error


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?mode=rw"  # This mode never creates a file, and reads a read-only one.
    try:
        with _lock, closing(sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True)) as database:
            yield database
    except sqlite3.Error as error:
        cause = error if path.exists() else "it does not exist"
        raise KnownError(f"cannot use {path} as the file of known memes: {cause}") from error


def _check_format(database: sqlite3.Connection, path: Path) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise KnownError(f"{path} is not a file of known memes. Name one that `hcedge remember` wrote")
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT_VERSION:
        raise KnownError(f"{path} has format {version}, and this hcedge reads format {FORMAT_VERSION}: upgrade hcedge")
