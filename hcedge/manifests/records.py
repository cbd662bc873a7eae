"""Streaming the records of a JSON Lines, JSON, CSV or TSV file, each with its line number."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from hcedge.errors import ManifestError
from hcedge.manifests.tables import Table

Record = dict[str, Any]

_CHUNK = 1 << 16
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# Decimals stay as typed. Pandas writes NaN for a missing value.
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_LONGEST_TOKEN = len("-Infinity")


def read_records(path: Path, header_keys: Collection[str]) -> Iterator[tuple[int, Record]]:
    """Yield each record with its line. A table's header is its first line that has one of `header_keys`."""
    try:
        with path.open("rb") as binary:
            # Without a byte order in its name, a codec insists on a byte-order mark, so nothing is guessed.
            encoding = json.detect_encoding(binary.read(4)).removesuffix("-le").removesuffix("-be")
        with path.open(encoding=encoding) as file:
            is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(file.read(_CHUNK))
        with path.open(encoding=encoding, newline=None if is_json else "") as file:
            yield from _json_records(path, file) if is_json else Table(path, file, header_keys)
    except UnicodeError as error:
        raise ManifestError(f'{path} is not UTF-8 text: save it as UTF-8 (in Excel, "CSV UTF-8")') from error
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror or error}") from error


def _json_records(path: Path, file: TextIO) -> Iterator[tuple[int, Record]]:
    """Stream objects that follow one another, in an array or not, however they are spread over lines."""
    text, position, line, open_arrays = "", 0, 1, 0
    while True:
        gap = _BETWEEN_OBJECTS.match(text, position)[0]  # type: ignore[index]
        position, line = position + len(gap), line + gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        try:
            value, end = _JSON.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if _is_cut_off(error) and (more := file.read(max(_CHUNK, len(text) - position))):
                text, position = text[position:] + more, 0
                continue
            if position == len(text):
                break
            raise ManifestError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})") from error
        if not isinstance(value, dict):
            raise ManifestError(f'{path}, line {line}: expected an object such as {{"img": "a.png", "text": "..."}}')
        yield line, value
        position, line = end, line + text.count("\n", position, end)
    if open_arrays > 0:
        raise ManifestError(f"{path}, line {line}: the JSON is not closed, so the file may be cut short")


def _is_cut_off(error: Exception) -> bool:
    """Tell whether the decoder ran into the end of the text that has been read so far."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or len(error.doc) - error.pos <= _LONGEST_TOKEN
    )
