"""Scoring a list of memes into a file or stream, in any of the output formats."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, TextIO

from hcedge.bundle.settings import Output
from hcedge.errors import HcedgeError
from hcedge.host.files import check_free, exclusive
from hcedge.inference.predictor import Predictor
from hcedge.manifests import Manifest, Meme
from hcedge.manifests.sources import MemeList, list_memes
from hcedge.results.resumable import ResultsFile
from hcedge.results.rows import Challenge, Csv, JsonLines, Row, predict_rows, write_rows

_FORMATS = {".csv": "csv", ".parquet": "parquet"}


class Cluster(Protocol):
    """Scores memes on other machines, as `hcedge.backfill.Backfill` does."""

    outputs: tuple[Output, ...]
    identity: str

    def known_digest(self) -> str: ...

    def rows(self, memes: Any, done: int) -> Iterator[Row]: ...


def write_results(
    classifier: Predictor | Cluster,
    memes: str | os.PathLike[str] | MemeList,
    output: str | os.PathLike[str] | TextIO,
    *,
    format: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    with_captions: bool = False,
) -> int:
    """Score memes as `hcedge predict` does, write one row for each, and return how many failed.

    Args:
        memes: A manifest, a folder of images, a Parquet file or one image.
        output: A file to write, or an open text stream.
        format: "jsonl", "csv", "challenge" or "parquet". By default it follows the file's name.
        resume: Continue a file that a stopped run began.
        with_captions: Also write the captions that were given, and not only those that OCR read.
    """
    path = Path(output) if isinstance(output, str | os.PathLike) else None
    listed = list_memes(Path(memes), output=path) if isinstance(memes, str | os.PathLike) else memes
    if path and isinstance(listed, Manifest) and listed.path.is_dir() and listed.output != path.resolve():
        listed = Manifest(listed.path, listed.columns, output=path)

    def rows(remaining: Iterable[Meme], done: int) -> Iterator[Row]:
        if isinstance(classifier, Predictor):
            return predict_rows(classifier, remaining, len(listed) - done, with_captions=with_captions)
        return classifier.rows(listed, done)

    format = choose_format(path, format, overwrite=overwrite, resume=resume)
    layouts: dict[str | None, JsonLines | Csv] = {
        "jsonl": JsonLines(),
        "csv": Csv(classifier.outputs),
        "challenge": Challenge(),
    }
    if not isinstance(output, str | os.PathLike):
        return write_rows(rows(listed, 0), output, layouts.get(format))
    path = Path(output)
    check_free(path, overwrite=True)  # The lock needs the folder, and whether the file is free is settled under it.
    with exclusive(path.resolve()):
        if format == "parquet":
            from hcedge.results.parquet import write_parquet

            check_free(path, overwrite=overwrite)
            return write_parquet(path, rows(listed, 0), classifier.outputs)
        file = ResultsFile(path, layouts[format], overwrite, resume)
        remaining = file.remaining(listed, classifier.identity, classifier.known_digest())
        file.write(rows(remaining, file.done))
        return file.failed


def choose_format(path: Path | None, format: str | None, *, overwrite: bool, resume: bool) -> str | None:
    """Settle the format, and refuse options that contradict each other."""
    format = format or (_FORMATS.get(path.suffix.lower(), "jsonl") if path else None)
    if resume and (overwrite or not path):
        raise HcedgeError("--resume needs -o FILE, and no --overwrite.")
    if format == "parquet" and (resume or not path):
        raise HcedgeError("Parquet needs -o FILE, and is written whole: for --resume, write JSON Lines.")
    return format
