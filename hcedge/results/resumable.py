"""Scoring a long list into a file, so that a stopped run can go on with no row lost or doubled."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hcedge.errors import HcedgeError
from hcedge.host.files import check_free
from hcedge.manifests import Meme
from hcedge.results.rows import Csv, JsonLines, Row


@dataclass
class ResultsFile:
    """A new file grows in place. One that replaces another grows as `FILE.partial`, so the earlier stays whole.

    `FILE.unfinished` stands beside it until the last row, and says which model wrote the rows so far.
    """

    path: Path
    layout: JsonLines | Csv
    overwrite: bool = False
    resume: bool = False
    done: int = 0
    failed: int = 0

    def __post_init__(self) -> None:
        self._marker = self.path.with_name(f"{self.path.name}.unfinished")
        partial = self.path.with_name(f"{self.path.name}.partial")
        if self._marker.exists() and not (self.overwrite or self.resume):
            raise HcedgeError(f"{self.path} is unfinished: pass --resume to go on with it, or --overwrite")
        check_free(self.path, overwrite=self.overwrite or self.resume)
        replacing = partial.exists() and self._marker.exists() if self.resume else self.path.exists()
        self._growing = partial if replacing else self.path
        self._kept_bytes = 0

    def remaining(self, memes: Iterable[Meme], model: str) -> Iterator[Meme]:
        """Pass over the memes that a stopped run has written. `model` identifies what gives the scores."""
        memes, self._model = iter(memes), model
        if not (self.resume and self._growing.exists()):
            return memes
        if self._marker.exists() and self._marker.read_text(encoding="utf-8") not in ("", model):
            raise HcedgeError(f"{self.path} was begun with another model or variant: use that, or pass --overwrite")
        with self._growing.open("rb") as file:
            for number, line in enumerate(itertools.takewhile(lambda line: line.endswith(b"\n"), file), start=1):
                if not self._keep(line, memes, is_header=number == 1 and self.layout.header is not None):
                    raise HcedgeError(
                        f"{self._growing}, line {number}: not the result of the next meme, so no --resume"
                    )
                self._kept_bytes += len(line)
            file.seek(self._kept_bytes)
            if not self._marker.exists() and not self._kept_bytes and file.read(1) not in b'{"':
                raise HcedgeError(f"{self.path} holds no results, so there is nothing to --resume")
        return memes

    def write(self, rows: Iterable[Row]) -> None:
        self._marker.write_text(self._model, encoding="utf-8")
        with self._growing.open("ab", buffering=0) as file:
            file.truncate(self._kept_bytes)
            if self.layout.header and not self._kept_bytes:
                self._append(file, self.layout.header)
            for row in rows:
                self._append(file, self.layout.line(row))
                self.failed += "error" in row
            os.fsync(file.fileno())
        self._growing.replace(self.path)
        self._marker.unlink()

    def _keep(self, line: bytes, memes: Iterator[Meme], *, is_header: bool) -> bool:
        text = line.decode(errors="replace").rstrip("\n")
        if is_header:
            return text == self.layout.header
        try:
            row, expected = self.layout.parse(text), self.layout.parse(self.layout.line({"id": next(memes).id}))
        except (ValueError, TypeError, StopIteration):
            return False
        self.done, self.failed = self.done + 1, self.failed + ("error" in row)
        return row.get("id") == expected.get("id") and ("score" in row or "error" in row)

    def _append(self, file: BinaryIO, line: str) -> None:
        """A whole line or none, even on a full disk."""
        data = rest = f"{line}\n".encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except BaseException:
            file.truncate(self._kept_bytes)
            raise
        self._kept_bytes += len(data)
