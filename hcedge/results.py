"""Writing predictions, one row for each meme."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from hcedge.errors import HcedgeError
from hcedge.manifests import Meme
from hcedge.progress import printable, write_line
from hcedge.runs import trace_memes
from hcedge.scoring import Scorer

Row = dict[str, Any]


def predict_rows(scorer: Scorer, memes: Iterable[Meme], total: int) -> Iterator[Row]:
    for meme, trace in trace_memes(scorer, memes, total):
        yield {"id": meme.id, **trace.prediction.to_dict()}


def write_rows(rows: Iterable[Row], file: TextIO) -> int:
    """A table on a terminal and JSON Lines elsewhere. Gives the number of rows that failed."""
    failed = 0
    for index, row in enumerate(rows):
        failed += "error" in row
        if not file.isatty():
            print(json.dumps(row), file=file, flush=True)
            continue
        result = f"{'error':<15}" if "error" in row else f"{row['score']:.4f}  {'flagged' if row['label'] else '-':<7}"
        line = printable(f"{result}  {row['id']}" + (f": {row['error']}" if "error" in row else ""))
        write_line(line if index else f"score   label    id\n{line}", file)
    return failed


@contextmanager
def results_file(path: Path, *, overwrite: bool) -> Iterator[TextIO]:
    """Rows stream into `path.partial`, which takes the place of `path` once it is whole."""
    if path.exists() and not overwrite:
        raise HcedgeError(f"{path} exists: choose another name, or pass --overwrite")
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        yield file
        os.fsync(file.fileno())
    partial.replace(path)
