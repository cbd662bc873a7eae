"""The on-disk cache of tower features and OCR captions, which lets each be computed only once."""

import io
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from hcedge.arrays import Floats
from hcedge.errors import HcedgeError
from hcedge.host.machine import cache_folder

_LOCK_TIMEOUT_SECONDS = 60


class FeatureCache:
    """Features and captions by key. Each write is a transaction, so runs can resume and can share the file.

    SQLite does not notice damage inside a value, so each entry has a checksum. A damaged entry counts as missing.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.damaged: set[str] = set()
        """The keys of the entries that failed their checksum."""
        database.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, checksum INTEGER, data BLOB)")

    def caption(self, key: str, read: Callable[[], str]) -> str:
        """Return the cached caption, and call `read` for it if there is none."""
        if (data := self._load(key)) is not None:
            return data.decode()
        caption = read()
        self._save({key: caption.encode()})
        return caption

    def get(self, key: str) -> Floats | None:
        data = self._load(key)
        return None if data is None else np.asarray(np.load(io.BytesIO(data), allow_pickle=False))

    def put(self, entries: Mapping[str, Floats]) -> None:
        files = {key: io.BytesIO() for key in entries}
        for key, features in entries.items():
            np.save(files[key], features, allow_pickle=False)
        self._save({key: file.getvalue() for key, file in files.items()})

    def _load(self, key: str) -> bytes | None:
        query = "SELECT CAST(checksum AS INTEGER), CAST(data AS BLOB) FROM entries WHERE key = ?"
        row: tuple[int | None, bytes | None] | None = self._database.execute(query, (key,)).fetchone()
        if row is None:
            return None
        checksum, data = row
        if data is None or checksum != _checksum(key, data):
            self.damaged.add(key)
            return None
        return data

    def _save(self, entries: Mapping[str, bytes]) -> None:
        rows = [(key, _checksum(key, data), data) for key, data in entries.items()]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)


def _checksum(key: str, data: bytes) -> int:
    """Cover the key too, because a damaged index could lead to another meme's intact entry."""
    return zlib.crc32(data, zlib.crc32(key.encode()))


@contextmanager
def open_cache(folder: str | os.PathLike[str] | None) -> Iterator[FeatureCache]:
    """Open the cache in `folder`, or in the user's cache folder. Only its owner can read it, as it describes memes."""
    path = Path(folder or cache_folder()) / "features.sqlite"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as database:
            yield FeatureCache(database)
    except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message can quote the damaged bytes.
        raise HcedgeError(f"the feature cache {path} failed ({error}): delete it, or move it with --cache") from error
