"""Tower features on disk, so that each is computed once."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from hcedge.arrays import Floats
from hcedge.errors import HcedgeError
from hcedge.host.machine import cache_folder


class FeatureCache:
    """Features and OCR captions by key. Each write is a transaction, so runs can resume and can share the file."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, width INTEGER, data BLOB)")
        database.execute("CREATE TABLE IF NOT EXISTS captions (key TEXT PRIMARY KEY, caption TEXT)")

    def caption(self, key: str, read: Callable[[], str]) -> str:
        """The cached caption, which `read` gives the first time."""
        row = self._database.execute("SELECT caption FROM captions WHERE key = ?", (key,)).fetchone()
        if row is not None:
            return str(row[0])
        caption = read()
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO captions VALUES (?, ?)", (key, caption))
        return caption

    def get(self, key: str) -> Floats | None:
        row = self._database.execute("SELECT width, data FROM features WHERE key = ?", (key,)).fetchone()
        return None if row is None else np.frombuffer(row[1], "<f4").reshape(-1, row[0])

    def put(self, entries: Mapping[str, Floats]) -> None:
        rows = [(key, features.shape[1], features.astype("<f4").tobytes()) for key, features in entries.items()]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)


@contextmanager
def open_cache(folder: str | os.PathLike[str] | None) -> Iterator[FeatureCache]:
    """Features reveal much about a meme, so only the owner may read them."""
    path = Path(folder or cache_folder()) / "features.sqlite"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            yield FeatureCache(database)
    except sqlite3.Error as error:
        raise HcedgeError(f"the feature cache {path} failed ({error}): delete it, or move it with --cache") from error
