"""The record of moderators' decisions: a history that only grows, and the evidence for the decisions in force."""

import hashlib
import os
import sqlite3
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import msgspec

from hcedge.arrays import Floats
from hcedge.bundle.baseline import unit_length
from hcedge.errors import HcedgeError, KnownError
from hcedge.inference.known import format1, storage
from hcedge.inference.known.codes import code
from hcedge.inference.known.evidence import Evidence, decode, encode, project
from hcedge.inference.known.words import Caption

FORMAT_VERSION = 2

MEME_CODE, OUTLINE_CODE, PDQ_CODE = KINDS_OF_CODE = range(3)

_APPLICATION_ID = int.from_bytes(b"hcKM", "big")
_PAGE_BYTES = 16_384  # A row of evidence is about 3 KB, which would leave much of a default page empty.

_SPACE = "CREATE TABLE space (uuid TEXT NOT NULL, backbone TEXT NOT NULL, towers TEXT NOT NULL, common BLOB NOT NULL)"
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE head (stamp TEXT NOT NULL, earlier TEXT NOT NULL)",
    """CREATE TABLE history (
        number INTEGER PRIMARY KEY,
        action TEXT NOT NULL CHECK (action IN ('allowed', 'blocked', 'forgotten')),
        id TEXT NOT NULL,
        moderator TEXT, reason TEXT, source TEXT, file_hash TEXT, pdq TEXT, caption TEXT, lettering TEXT, meme TEXT,
        time TEXT NOT NULL,
        uid TEXT NOT NULL UNIQUE,
        ended_by INTEGER
    )""",
    "CREATE INDEX ids ON history (id)",
    "CREATE INDEX files ON history (file_hash) WHERE file_hash IS NOT NULL",
    "CREATE INDEX endings ON history (ended_by) WHERE ended_by IS NOT NULL",
    """CREATE TABLE evidence (
        number INTEGER PRIMARY KEY,
        features BLOB NOT NULL, outline_code BLOB, outlines BLOB, needs_caption INTEGER NOT NULL, seal BLOB, sketch BLOB
    )""",
    # The codes stand apart so that a process can read them all without the evidence, which is fifty times as large.
    "CREATE TABLE hashes (kind INTEGER, number INTEGER, code BLOB NOT NULL, PRIMARY KEY (kind, number)) WITHOUT ROWID",
)
_IN_FORCE = "action != 'forgotten' AND ended_by IS NULL"
_CONTENT = ("reason", "source", "file_hash", "pdq", "caption", "lettering", "meme")


@dataclass(frozen=True)
class Space:
    """The feature space of a file. It is fixed by the first decision that has features."""

    backbone: str
    towers: str
    """The fingerprint of the towers' weights."""
    common: Floats
    """The direction that all image features share, as a unit vector."""


@dataclass(frozen=True)
class Event:
    """One line of the history. A decision that has been forgotten keeps only its id, moderator and time."""

    number: int
    """A later line has a higher number. The record assigns it."""
    action: Literal["allowed", "blocked", "forgotten"]
    id: str
    moderator: str | None = None
    reason: str | None = None
    source: str | None = None
    """Where the meme came from, such as the name of its file."""
    file_hash: str | None = None
    """The SHA-256 of the file."""
    pdq: str | None = None
    caption: str | None = None
    """The caption that was given, in its cleaned form."""
    lettering: str | None = None
    """The words that OCR read in the picture."""
    meme: str | None = None
    """A hash of the image and the given caption, by which a later decision on the same meme is recognised."""
    time: str = field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))
    uid: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The line's name in every replica."""
    ended_by: int | None = None
    """The number of the line that replaced or forgot this decision, or None while it is in force."""

    @property
    def label(self) -> int:
        return int(self.action == "blocked")

    @property
    def in_force(self) -> bool:
        return self.action != "forgotten" and self.ended_by is None

    def words(self, *, read: bool) -> Caption:
        """Return the lettering if `read`, and else the given caption. Each stands in for the other if it is missing."""
        if self.lettering is not None and (read or not self.caption):
            return Caption(self.lettering, read=True)
        return Caption(self.caption or "", read=False)


Entry = tuple[Event, Evidence | None]
"""A hash from a PDQ list has no evidence, and neither has a line that is not in force."""

_FIELDS = [column.name for column in fields(Event)]
_ENTRIES = "SELECT * FROM history LEFT JOIN evidence USING (number)"


class Record:
    """The file, within one transaction."""

    def __init__(self, database: sqlite3.Connection, stamp: str, *, has_history: bool) -> None:
        self._run = database.execute
        self.stamp = stamp
        """This changes with every write."""
        self.has_history = has_history
        """Whether forgetting leaves a line. In format 1 it does not."""

    def space(self) -> Space | None:
        row = self._run("SELECT backbone, towers, common FROM space").fetchone()
        return row and Space(row[0], row[1], unit_length(decode(row[2])))

    def set_space(self, space: Space) -> None:
        row = (uuid.uuid4().hex, space.backbone, space.towers, encode(space.common))
        self._run("INSERT INTO space VALUES (?, ?, ?, ?)", row)

    def count(self) -> int:
        return int(self._run(f"SELECT count(*) FROM history WHERE {_IN_FORCE}").fetchone()[0])

    def last_number(self) -> int:
        return int(self._run("SELECT max(number) FROM history").fetchone()[0] or 0)

    def uid(self, number: int) -> str | None:
        return next((uid for (uid,) in self._run("SELECT uid FROM history WHERE number = ?", (number,))), None)

    def number(self, uid: str) -> int | None:
        return next((number for (number,) in self._run("SELECT number FROM history WHERE uid = ?", (uid,))), None)

    def codes_after(self, number: int, kind: int) -> Iterable[tuple[int, bytes]]:
        return self._run("SELECT number, code FROM hashes WHERE kind = ? AND number > ?", (kind, number))

    def ended_after(self, number: int) -> list[int]:
        return [ended for (ended,) in self._run("SELECT number FROM history WHERE ended_by > ?", (number,))]

    def with_file(self, file_hash: str | None, most: int) -> list[int]:
        query = f"SELECT number FROM history WHERE file_hash = ? AND {_IN_FORCE} ORDER BY number DESC LIMIT ?"
        return [number for (number,) in self._run(query, (file_hash, most))]

    def with_id(self, name: str) -> list[Event]:
        return [Event(*row) for row in self._run("SELECT * FROM history WHERE id = ?", (name,))]

    def events(self, after: int = 0, limit: int | None = None) -> Iterator[Event]:
        query = "SELECT * FROM history WHERE number > ? ORDER BY number LIMIT ?"
        return (Event(*row) for row in self._run(query, (after, -1 if limit is None else limit)))

    def entries(self, numbers: Sequence[int] | None = None) -> Iterator[Entry]:
        """Yield the lines with these numbers, or all of them, in rising order."""
        chosen = "" if numbers is None else f"WHERE number IN ({', '.join('?' * len(numbers))})"
        for row in self._run(f"{_ENTRIES} {chosen} ORDER BY number", numbers or ()):
            event, (features, outline_code, outlines, needs_caption, *rest) = row[: len(_FIELDS)], row[len(_FIELDS) :]
            evidence = Evidence(features, outline_code, outlines, bool(needs_caption), *rest)
            yield Event(*event), None if features is None else evidence

    def digest(self) -> str:
        """Hash the decisions in force. Their order counts only among those on one file, where the last one wins."""
        digest = hashlib.sha256()
        columns = "coalesce(file_hash, meme), id, action, meme"
        for row in self._run(f"SELECT {columns} FROM history WHERE {_IN_FORCE} ORDER BY 1, number"):
            digest.update(msgspec.json.encode(row))
        return digest.hexdigest()

    def add(self, event: Event, evidence: Evidence | None = None, common: Floats | None = None) -> int:
        """Append a line, and return its number."""
        number = self._insert("history", [None, *(getattr(event, name) for name in _FIELDS[1:])])
        codes = {PDQ_CODE: bytes.fromhex(event.pdq)} if event.in_force and event.pdq else {}
        if evidence is not None:
            assert common is not None
            self._insert("evidence", [number, *msgspec.structs.astuple(evidence)])
            words = event.words(read=not evidence.needs_caption)
            codes = {MEME_CODE: code(project(decode(evidence.features, len(common)), words, common))}
            codes |= {OUTLINE_CODE: evidence.outline_code} if evidence.outline_code else {}
        for kind, bits in codes.items():
            self._insert("hashes", [kind, number, bits])
        return number

    def end(self, number: int, by: int, *, erase: bool) -> None:
        """Take a decision out of force. With `erase`, nothing that describes its meme is left."""
        erased = "".join(f", {column} = NULL" for column in _CONTENT) if erase else ""
        self._run(f"UPDATE history SET ended_by = ?{erased} WHERE number = ?", (by, number))
        self._run("DELETE FROM evidence WHERE number = ?", (number,))
        self._run(f"DELETE FROM hashes WHERE kind IN {tuple(KINDS_OF_CODE)} AND number = ?", (number,))

    def _insert(self, table: str, row: Sequence[Any]) -> int:
        """SQLite refuses lone surrogates, which a file's name can hold."""
        values = [storable(value) if isinstance(value, str) else value for value in row]
        return self._run(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", values).lastrowid or 0


def storable(text: str | int) -> str:
    return str(text).encode(errors="backslashreplace").decode()


def create_file(path: Path) -> bool:
    """Create the file unless it exists, and say whether this call did. Several processes may try at once."""
    if not storage.is_new(path):
        return False
    storage.reserve(path)
    with storage.connect(path) as database:
        database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        database.execute("BEGIN IMMEDIATE")
        if database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return False
        for statement in (_SPACE, *_SCHEMA):
            database.execute(statement)
        storage.renew_stamp(database, "")
        database.commit()
        storage.use_log(database)
    return True


@contextmanager
def transaction(path: str | os.PathLike[str], *, write: bool = False) -> Iterator[Record]:
    """Open the record. A file of format 1 is read as it is, and is migrated by the first write."""
    with storage.connect(path := Path(path)) as database:
        if write:
            _format(database, path)  # Another program's file must be left alone.
        else:
            database.execute("BEGIN")
        with storage.writing(database) if write else nullcontext():
            is_old, stamp = _format(database, path) == 1, storage.stamp(database)
            if is_old and write:
                format1.migrate(database, _SCHEMA)
            elif is_old:
                format1.present(database)
                stamp += str(path.stat().st_mtime_ns)
            if write:
                storage.renew_stamp(database, stamp)
            yield Record(database, stamp, has_history=write or not is_old)


@contextmanager
def unless_damaged(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report what decoding an entry's bytes raises as the file's fault."""
    try:
        yield
    except HcedgeError:
        raise
    except (TypeError, ValueError, zlib.error) as error:
        raise KnownError(f"cannot use {path} as known memes: an entry is damaged ({error})") from error


def snapshot(path: str | os.PathLike[str], destination: str | os.PathLike[str]) -> None:
    """Write a consistent, owner-only copy of a file of known memes, even while other processes write to it."""
    with storage.connect(Path(path)) as source:
        _format(source, Path(path))
        storage.reserve(Path(destination))
        with closing(sqlite3.connect(destination)) as copy:
            source.backup(copy)


def _format(database: sqlite3.Connection, path: Path) -> int:
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise KnownError(f"{path} is not a file of known memes", remedy="Name one that `hcedge remember` wrote")
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
        raise KnownError(f"{path} has format {version}, and this hcedge reads up to {FORMAT_VERSION}: upgrade hcedge")
    return int(version)
