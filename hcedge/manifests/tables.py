"""Reading CSV and TSV files as spreadsheets, scripts and people write them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, TextIO

from hcedge.errors import ManifestError

_SEPARATORS = ",\t;|"
_TITLE_LINES = 50
_CELL_CHARACTERS = 1 << 24


def column_key(name: str) -> str:
    """Return the spelling that makes `File Name`, `file-name` and `file_name` one column."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Table:
    """A file's rows under its header, which is the first line that has one of `keys`."""

    def __init__(self, path: Path, file: TextIO, keys: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _CELL_CHARACTERS))  # A huge caption fails only its own row.
        self._path, self._file = path, file
        self._header_line, self._separator, self._names = _find_header(path, file, keys)

    def __iter__(self) -> Iterator[tuple[int, dict[str, str | None]]]:
        """Yield each row that has any text with its line. Blank cells are None."""
        for line, cells in self._rows(csv.QUOTE_NONE if self._is_plain_tsv() else csv.QUOTE_MINIMAL):
            pairs = itertools.zip_longest(self._names, cells, fillvalue="")
            yield line, {name: cell if cell.strip() else None for name, cell in pairs if name.strip()}

    def _is_plain_tsv(self) -> bool:
        """Tell whether a quote is an ordinary character in this file.

        Spreadsheets quote a TSV's cells as they do a CSV's, and scripts just join the cells with tabs. A file is of the
        second kind if it makes no sense as the first, and each of its lines is one full row.
        """
        try:
            for _ in self._rows(csv.QUOTE_MINIMAL) if self._separator == "\t" else ():
                pass
        except ManifestError:
            return all(line.count("\t") == len(self._names) - 1 for line in self._body() if line.strip())
        return False

    def _rows(self, quoting: Literal[0, 3]) -> Iterator[tuple[int, list[str]]]:
        separator, width, line = self._separator, len(self._names), self._header_line + 1
        rows = csv.reader(self._body(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        try:
            for cells in rows:
                last = self._header_line + rows.line_num
                if last > line and any(_holds_a_row(cell, separator) for cell in cells):
                    raise csv.Error(f"a quote opens here and closes on line {last}, around what looks like other rows")
                if any(cell.strip() for cell in cells[width:]):
                    raise csv.Error(f"{len(cells)} cells under {width} column names")
                if any(cell.strip() for cell in cells) and cells != self._names:
                    yield line, cells
                line = last + 1
        except csv.Error as error:
            fix = f"If a cell holds {separator!r} or a quote, put it in quotes and double the quotes inside it"
            raise ManifestError(f"{self._path}, line {line}: {error}. {fix}") from error

    def _body(self) -> Iterator[str]:
        self._file.seek(0)
        return itertools.islice(self._file, self._header_line, None)


def _holds_a_row(cell: str, separator: str) -> bool:
    """Tell whether a cell of several lines has the separators of other rows in it.

    A caption may well have a comma, so any separator but a tab counts only together with the name of an image.
    """
    if "\n" not in cell and "\r" not in cell:
        return False
    image_name = rf"\.(png|jpe?g|gif|webp|bmp|tiff?|avif|hei[cf]|mp4|webm) *([{separator}\r\n]|$)"
    return separator in cell and (separator == "\t" or bool(re.search(image_name, cell, re.IGNORECASE)))


def _find_header(path: Path, file: TextIO, keys: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's line, the separator and the columns' names."""
    for number, line in enumerate(itertools.islice(file, _TITLE_LINES), start=1):
        try:
            splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _SEPARATORS}
        except csv.Error as error:
            raise ManifestError(f"{path}, line {number}: {error}") from error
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
