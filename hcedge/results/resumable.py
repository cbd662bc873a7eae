"""Scoring a long list into a file, so that a stopped run can go on with no row lost or doubled."""

import csv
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
    """A file of results that grows by one line for each meme. The caller must hold `exclusive(path)`.

    A new file grows in place. One that replaces another grows as `FILE.partial`, so the earlier one stays whole.
    `FILE.unfinished` stands beside it until the last row, and says which model and known memes decided so far.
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
        self._kept_bytes, self._is_same_model = 0, False

    def remaining(self, memes: Iterable[Meme], model: str, known: str = "") -> Iterator[Meme]:
        """Pass over the memes that an earlier run has written.

        `model` is the identity of what gives the scores, and `known` the digest of its known memes, if it has any.
        """
        memes, self._model, self._known = iter(memes), model, known
        if not (self.resume and self._growing.exists()):
            return memes
        if self._marker.exists():
            began_with, _, decisions = self._marker.read_text(encoding="utf-8", errors="replace").partition("\n")
            self._check_model(began_with)
            if began_with and decisions.strip() != known:
                raise HcedgeError(
                    f"{self.path} was begun with other known memes: pass --known as it was then, or --overwrite"
                )
        with self._growing.open("rb") as file:
            for number, line in enumerate(itertools.takewhile(lambda line: line.endswith(b"\n"), file), start=1):
                self._keep(line.decode(errors="replace").rstrip("\n"), number, memes)
                self._kept_bytes += len(line)
            file.seek(self._kept_bytes)
            if not self._marker.exists() and not self._kept_bytes and file.read(1) not in b'{"':
                raise HcedgeError(f"cannot resume: {self.path} holds no results")
        if self.done > self.failed and not self._is_same_model and next(memes, None) is not None:
            raise HcedgeError(
                f"cannot resume: {self.path} is finished and does not say which model wrote it, so more rows could "
                "come from another one. Pass --overwrite"
            )
        return memes

    def write(self, rows: Iterable[Row]) -> None:
        self._marker.write_text(f"{self._model}\n{self._known}", encoding="utf-8")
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

    def _check_model(self, recorded: str | None) -> None:
        if recorded and recorded != self._model:
            raise HcedgeError(f"{self.path} was begun with another model or variant: use that, or pass --overwrite")
        self._is_same_model |= bool(recorded)

    def _keep(self, text: str, number: int, memes: Iterator[Meme]) -> None:
        """Count a line as the next meme's result, or refuse to resume."""

        def refusal(problem: str) -> HcedgeError:
            return HcedgeError(f"cannot resume: line {number} of {self._growing} {problem}")

        if number == 1 and self.layout.header is not None:
            if text != self.layout.header:
                raise refusal("is not the header that this run writes")
            return
        try:
            row = self.layout.parse(text)
        except (ValueError, TypeError, RecursionError, csv.Error):
            row = {}
        if "score" not in row and "error" not in row:
            raise refusal("is not a result")
        if (meme := next(memes, None)) is None:
            raise refusal("is a result, but the manifest has no more memes")
        if row.get("id") != self.layout.parse(self.layout.line({"id": meme.id})).get("id"):
            raise refusal(f"has id {row.get('id')!r}, but the next meme in the manifest is {meme.id!r}")
        self._check_model(row.get("model"))
        if not self._known and ("match" in row or "match.id" in row):
            raise refusal("was decided by a known meme, and this run has no --known")
        self.done, self.failed = self.done + 1, self.failed + ("error" in row)

    def _append(self, file: BinaryIO, line: str) -> None:
        """Write a whole line or none of it, even on a full disk."""
        data = rest = f"{line}\n".encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except BaseException:
            file.truncate(self._kept_bytes)
            raise
        self._kept_bytes += len(data)
