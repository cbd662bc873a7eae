"""From a JSON Lines, JSON, CSV or TSV file to records, streamed, each with its line number."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from hcedge.errors import ManifestError

Record = dict[str, Any]

_SEPARATORS = ",\t;|"
_TITLE_LINES = 50
_CHUNK = 1 << 16
_RECORD_CHARACTERS = 1 << 24
# Decimals stay as typed. Pandas writes NaN for a missing value.
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)
# ijson knows no NaN. This quote follows a character that neither escapes it nor can precede a string, so it ends a key.
_NAN_VALUE = re.compile(r'(?<=[^\s\\:,\[{])" *: *(?:NaN|-?Infinity)')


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
            yield from _json_records(path, file, start) if is_json else _table_records(path, file, header_keys)
    except UnicodeError as error:
        raise ManifestError(f'{path} is not UTF-8 text: save it as UTF-8 (in Excel, "CSV UTF-8")') from error
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror or error}") from error


def _json_lines(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(file, start=1):
        try:
            if text := text.strip().removesuffix(","):
                yield line, _JSON.decode(text)
        except (ValueError, RecursionError) as error:
            raise ManifestError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})") from error


def _json_document(path: Path, file: TextIO, *, is_array: bool) -> Iterator[tuple[int, Any]]:
    """Stream the items of an array, or indented objects that follow one another."""
    import ijson.backends.python  # The C backend mangles half an emoji, which a caption that was cut short can end in.

    values = ijson.sendable_list()
    parser = ijson.backends.python.items_coro(values, "item" if is_array else "", multiple_values=True)
    line, first_line = 1, 0
    try:
        for piece in _split_before_braces(file):
            if not first_line and piece.startswith("{"):
                first_line = line
            parser.send(_NAN_VALUE.sub('": null', piece).encode())
            for value in values:
                if isinstance(value, dict):
                    value = {name: str(cell) if isinstance(cell, Decimal) else cell for name, cell in value.items()}
                yield first_line or line, value
                first_line = 0
            values.clear()
            line += piece.count("\n")
        parser.close()
    except ijson.IncompleteJSONError as error:
        raise ManifestError(f"{path}, line {line}: the JSON is not closed, so the file may be cut short") from error
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise ManifestError(f"{path}, line {first_line or line}: not valid JSON ({error})") from error
    finally:
        with suppress(ijson.JSONError):  # A reader that stops early leaves the JSON unclosed.
            parser.close()


def _split_before_braces(file: TextIO) -> Iterator[str]:
    """Yield the text in pieces that each begin at most one object, which tells each object's line."""
    piece = ""
    while chunk := file.read(_CHUNK):
        first, *others = chunk.split("{")
        piece += first
        for other in others:
            if piece:
                yield piece
            piece = "{" + other
    yield piece


def _json_records(path: Path, file: TextIO, start: str) -> Iterator[tuple[int, Record]]:
    is_array, is_indented = start.lstrip().startswith("["), re.match(r"\s*\{\s*\n", start)
    values = _json_document(path, file, is_array=is_array) if is_array or is_indented else _json_lines(path, file)
    for line, value in values:
        if not isinstance(value, dict):
            raise ManifestError(f'{path}, line {line}: expected an object such as {{"img": "a.png", "text": "..."}}')
        yield line, value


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
