"""From a JSON Lines, JSON, CSV or TSV file to records, streamed, each with its line number."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from hcedge.errors import ManifestError

Record = dict[str, Any]

_SEPARATORS = ",\t;|"
_TITLE_LINES = 50
_CHUNK = 1 << 16
_RECORD_CHARACTERS = 1 << 24
_BLANK = re.compile(r"\s*")
# Decimals stay as typed. Pandas writes NaN for a missing value.
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)


def column_key(name: str) -> str:
    """`File Name`, `file-name` and `file_name` are one column."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_records(path: Path, header_keys: Collection[str]) -> Iterator[tuple[int, Record]]:
    """A table's header is its first line with one of `header_keys`, and its blank cells are None."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start = file.read(_CHUNK)
            file.seek(0)
            if "\0" in start[:4]:  # UTF-16 of plain letters is valid UTF-8
                raise UnicodeError
            is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\[?\s*\{\s*"', start)
            yield from _json_records(path, file) if is_json else _table_records(path, file, header_keys)
    except UnicodeError as error:
        raise ManifestError(f'{path} is not UTF-8 text: save it as UTF-8 (in Excel, "CSV UTF-8")') from error
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror or error}") from error


class _JsonStream:
    """JSON values one after another, with only the current one in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._advance(_BLANK.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.position)
            except (ValueError, RecursionError) as error:
                if len(self.text) - self.position > _RECORD_CHARACTERS or not self._read_more():
                    raise self.error(f"not valid JSON ({getattr(error, 'msg', error)})") from error
            else:
                self._advance(end)
                return value

    def error(self, cause: str) -> ManifestError:
        return ManifestError(f"{self.path}, line {self.line}: {cause}")

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)


def _json_records(path: Path, file: TextIO) -> Iterator[tuple[int, Record]]:
    stream = _JsonStream(path, file)
    in_array = stream.take("[")
    while stream.peek():
        if in_array and stream.take("]"):
            in_array = False
            continue
        if stream.peek() != "{":
            raise stream.error('expected an object such as {"img": "a.png", "text": "..."}')
        yield stream.line, stream.value()
        stream.take(",")
    if in_array:
        raise stream.error("the array is not closed: the file may be cut short")


def _table_records(path: Path, file: TextIO, header_keys: Collection[str]) -> Iterator[tuple[int, Record]]:
    csv.field_size_limit(max(csv.field_size_limit(), _RECORD_CHARACTERS))  # so a huge caption fails its row alone
    header_line, separator, header = _find_header(path, file, header_keys)
    rows = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} column names")
            if any(cell.strip() for cell in cells) and cells != header:
                pairs = itertools.zip_longest(header, cells, fillvalue="")
                yield line, {name: cell if cell.strip() else None for name, cell in pairs if name.strip()}
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise ManifestError(
            f"{path}, line {line}: {error}. Put a cell that holds {separator!r} or quotes in quotes, and double its own"
        ) from error


def _find_header(path: Path, file: TextIO, keys: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(itertools.islice(file, _TITLE_LINES), start=1):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _SEPARATORS}
        headers = {mark: names for mark, names in splits.items() if any(column_key(name) in keys for name in names)}
        if headers:
            separator = max(headers, key=lambda mark: len(headers[mark]))
            named = [column_key(name) for name in headers[separator] if name.strip()]
            if twice := [name for name in named if named.count(name) > 1]:
                raise ManifestError(f"{path}, line {number}: two columns are named {twice[0]!r}")
            return number, separator, headers[separator]
    raise ManifestError(
        f"{path}, line 1: no header with an image column ({', '.join(keys)}). Name yours with --image-column"
    )
