"""Streaming the records of a JSON Lines, JSON, CSV or TSV file, each with its line number."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from hcedge.errors import ManifestError
from hcedge.manifests.tables import column_key, table_records

__all__ = ["Record", "column_key", "read_records"]

Record = dict[str, Any]

_CHUNK = 1 << 16
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# Decimals stay as typed. Pandas writes NaN for a missing value.
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)
# ijson knows no NaN. This quote follows a character that neither escapes it nor can precede a string, so it ends a key.
_NAN_VALUE = re.compile(r'(?<=[^\s\\:,\[{])" *: *(?:NaN|-?Infinity)')


def read_records(path: Path, header_keys: Collection[str]) -> Iterator[tuple[int, Record]]:
    """Yield each record with its line. A table's header is its first line that has one of `header_keys`."""
    try:
        with path.open("rb") as binary:
            # Without a byte order in its name, a codec insists on a byte-order mark, so nothing is guessed.
            encoding = json.detect_encoding(binary.read(4)).removesuffix("-le").removesuffix("-be")
        with path.open(encoding=encoding, newline="") as file:
            start = file.read(_CHUNK)
            file.seek(0)
            is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start)
            yield from _json_records(path, file, start) if is_json else table_records(path, file, header_keys)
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
    is_array, is_indented = start.lstrip().startswith("["), re.match(r"\s*\{\s*[\r\n]", start)
    values = _json_document(path, file, is_array=is_array) if is_array or is_indented else _json_lines(path, file)
    for line, value in values:
        if not isinstance(value, dict):
            raise ManifestError(f'{path}, line {line}: expected an object such as {{"img": "a.png", "text": "..."}}')
        yield line, value
