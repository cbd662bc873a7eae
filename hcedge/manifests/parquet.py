"""Reading memes from Parquet files."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hcedge.errors import ManifestError, needs_extra
from hcedge.manifests import Columns, Meme, find_columns, is_passed_over, read_meme, warn_of_ocr

with needs_extra("ray", "Parquet"):
    import pyarrow as pa
    import pyarrow.dataset

_ROWS_READ = 64


@dataclass(frozen=True)
class RowGroup:
    """A part of a file that can be read on its own."""

    fragment: Any
    columns: Columns
    names: dict[str, str]
    """The file's columns, by role."""
    first: int
    """How many rows of all the files come before it."""
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[Meme]:
        image, folder = self.names["image"], Path(self.fragment.path).parent
        try:
            batches = self.fragment.to_batches(columns=list(self.names.values()), batch_size=_ROWS_READ)
            for row, record in enumerate((record for batch in batches for record in batch.to_pylist()), self.first):
                source = image_source(record[image])
                if isinstance(source, bytes):  # It has no name, so by default its id is its row's number.
                    meme = read_meme(record | {image: None}, self.columns, folder)
                    yield replace(meme, id=row if meme.id == "" else meme.id, image=source)
                else:
                    yield read_meme(record | {image: source}, self.columns, folder)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise ManifestError(f"cannot read {self.fragment.path}: {error}") from error


class ParquetMemes:
    """The memes of a Parquet file, or of all those in a folder but `output`, in order of their names."""

    def __init__(
        self, path: str | os.PathLike[str], columns: Columns | None = None, output: Path | None = None
    ) -> None:
        self.parts: list[RowGroup] = []
        self._count, columns, files = 0, columns or Columns(), Path(path).absolute()
        inside = sorted(file for file in files.rglob("*.parquet") if not is_passed_over(file, output))
        for file in inside if files.is_dir() else [files]:
            try:
                (fragment,) = pyarrow.dataset.dataset([file], format="parquet").get_fragments()
                names = _find_columns(fragment.physical_schema.names, columns)
                for group in fragment.split_by_row_group():
                    self.parts.append(RowGroup(group, columns, names, self._count, group.row_groups[0].num_rows))
                    self._count += len(self.parts[-1])
            except (pa.ArrowException, OSError, ValueError) as error:
                raise ManifestError(f"cannot read {file} as Parquet: {error}") from error
        if not self._count:
            raise ManifestError(f"{path} lists no memes")
        if not any("caption" in part.names for part in self.parts):
            first = self.parts[0].fragment
            texts = [field.name for field in first.physical_schema if field.type in (pa.string(), pa.large_string())]
            blank = dict.fromkeys(self.parts[0].names.values())
            warn_of_ocr(path, (blank | row for row in first.head(_ROWS_READ, columns=texts).to_pylist()), columns)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Meme]:
        return itertools.chain.from_iterable(self.parts)


def _find_columns(present: Sequence[str], columns: Columns) -> dict[str, str]:
    names = find_columns(columns, tuple(present))
    for role in ("caption", "id"):
        if getattr(columns, role) and role not in names:
            raise ValueError(f"it has no column {getattr(columns, role)!r}")
    return {role: name for role, name in names.items() if role != "label"}


def image_source(cell: Any) -> Any:
    """Return a cell's bytes or path. Hugging Face data sets hold a struct of both, and null is an empty file."""
    return (cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell) or b""
