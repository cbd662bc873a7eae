"""Turning predictions into rows, and rows into lines of JSON, CSV or a terminal's table."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any, Protocol, TextIO

from hcedge.bundle.settings import Output
from hcedge.host.progress import printable, write_line
from hcedge.inference.prediction import FAILURE_FIELDS, Match, field_names
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import infer_memes
from hcedge.manifests import Meme

Row = dict[str, Any]


def predict_rows(
    predictor: Predictor, memes: Iterable[Meme], total: int, *, with_captions: bool = False
) -> Iterator[Row]:
    """Yield a row for each meme. It has `text` if OCR read the caption, or if `with_captions` is set."""
    for meme, inference in infer_memes(predictor, memes, total):
        given = {"text": meme.caption} if with_captions and meme.caption is not None else {}
        yield {"id": meme.id, **inference.prediction.to_dict(), **given}


class Layout(Protocol):
    """Each row takes exactly one line, and no line holds a control character."""

    @property
    def header(self) -> str | None: ...

    def line(self, row: Row) -> str: ...


class JsonLines:
    header = None

    def line(self, row: Row) -> str:
        return json.dumps(row)

    def parse(self, line: str) -> Row:
        return dict(json.loads(line))


class Csv:
    def __init__(self, outputs: Sequence[Output]) -> None:
        per_output = [f"score.{output.name}" for output in outputs] if len(outputs) > 1 else []
        nested = {"match": [f"match.{field.name}" for field in fields(Match)]}
        self._columns = ["id", *(column for name in field_names(1) for column in nested.get(name, [name]))]
        self._columns += FAILURE_FIELDS
        self._columns[3:3] = per_output  # They follow the id, the score and the label.
        self.header = self.line(dict(zip(self._columns, self._columns, strict=True)))

    def line(self, row: Row) -> str:
        row = row | {f"score.{name}": score for name, score in row.get("scores", {}).items()}
        row |= {f"match.{name}": value for name, value in row.get("match", {}).items()}
        buffer = io.StringIO()
        # Text is always quoted, so that a spreadsheet set to another separator cannot start a cell inside it.
        writer = csv.writer(buffer, lineterminator="", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_as_text(row.get(column, "")) for column in self._columns)
        return buffer.getvalue()

    def parse(self, line: str) -> Row:
        return {name: cell for name, cell in zip(self._columns, next(csv.reader([line])), strict=True) if cell}


class Challenge(Csv):
    """The Hateful Memes challenge's submission file. A meme that failed has blank cells."""

    def __init__(self) -> None:
        self._columns = ["id", "score", "label"]
        self.header = "id,proba,label"

    def parse(self, line: str) -> Row:
        row = super().parse(line)
        return row if "score" in row else row | {"error": "failed"}


class TerminalTable:
    header = "score   label    id"

    def line(self, row: Row) -> str:
        if "error" in row:
            return printable(f"{'error':<15}  {row['id']}: {row['error']}")
        flagged = [name for name, label in row.get("labels", {}).items() if label]
        cells = [
            f"{row['score']:.4f}  {'flagged' if row['label'] else '-':<7}  {row['id']}",
            f"[{', '.join(flagged)}]" if flagged else "",
            f"(known: {row['match']['id']})" if "match" in row else "",
            " ".join(row.get("text", "").split()),
        ]
        return printable("  ".join(filter(None, cells)))


def write_rows(rows: Iterable[Row], file: TextIO, layout: Layout | None = None) -> int:
    """Write the rows, by default as a table on a terminal and as JSON Lines elsewhere. Return how many failed."""
    layout = layout or (TerminalTable() if file.isatty() else JsonLines())
    if layout.header:
        write_line(layout.header, file)
    failed = 0
    for row in rows:
        failed += "error" in row
        write_line(layout.line(row), file)
        file.flush()
    return failed


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula, also after a `;` that it may split at."""
    return (
        re.sub(r"(^|;)(?=[\s\"]*[-+=@])", r"\1'", printable(" ".join(cell.split()))) if isinstance(cell, str) else cell
    )
