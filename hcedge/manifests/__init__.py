"""Lists of memes: a manifest file or a folder of images."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.arrays import Flags
from hcedge.errors import ManifestError
from hcedge.host.progress import log
from hcedge.manifests.labels import LabelReader
from hcedge.manifests.records import Record, column_key, read_records

_USUAL_COLUMNS = {
    "image": ("img", "image", "file_name", "image_path", "img_path", "image_name"),
    "caption": ("text", "caption"),
    "label": ("label", "labels"),
    "id": ("id",),
}
# Every other file in a folder is scored or reported, whatever its name, so no meme is passed over in silence.
_NOT_IMAGES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".md", ".db", ".ini", ".xmp")


@dataclass(frozen=True)
class Meme:
    id: str | int
    image: Path | bytes
    caption: str | None
    label: Any = None
    """As written. `Manifest.truth` reads it."""
    line: int = 0
    fields: Record = field(default_factory=dict, compare=False)
    """Every column, as written."""


@dataclass(frozen=True)
class Columns:
    """Column names, where they are not the usual ones, and the label names of each class."""

    image: str | None = None
    caption: str | None = None
    label: str | None = None
    id: str | None = None
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()


class Manifest:
    """Memes read afresh from disk on each pass, so memory does not grow with their number.

    `len` makes one pass, and so finds a malformed line before any long work.
    """

    def __init__(self, path: str | os.PathLike[str], columns: Columns | None = None) -> None:
        self.path = Path(path)
        self.columns = columns or Columns()
        if not (self.path.is_file() or self.path.is_dir()):
            cause = "is a pipe or device: save it to a file first" if self.path.exists() else "does not exist"
            raise ManifestError(f"{path} {cause}")

    def __iter__(self) -> Iterator[Meme]:
        return self._folder_memes(self.path) if self.path.is_dir() else self._file_memes()

    def __len__(self) -> int:
        return self._count

    def pairs(self) -> Iterator[tuple[Path | bytes, str | None]]:
        """What `Classifier.predict_many` takes."""
        return ((meme.image, meme.caption) for meme in self)

    def truth(self) -> Flags:
        """Every meme's label, as whether it is hateful."""
        reader = LabelReader(self.columns.positive, self.columns.negative)

        def read(meme: Meme) -> bool:
            try:
                if meme.label is None:
                    raise ValueError("no label (name its column with --label-column if that is not `label`)")
                return reader.read(meme.label)
            except ValueError as error:
                raise ManifestError(f"{self.where(meme)}: {error}") from error

        return np.fromiter(map(read, self), bool, len(self))

    def where(self, meme: Meme) -> str:
        return f"{self.path}, line {meme.line}" if meme.line else str(meme.image)

    @cached_property
    def _count(self) -> int:
        captioned = Counter(meme.caption is not None for meme in self)
        if not captioned:
            raise ManifestError(f"{self.path} lists no memes")
        if self.path.is_file() and not captioned[True]:
            warn_of_ocr(self.path)
        return captioned.total()

    def _folder_memes(self, folder: Path) -> Iterator[Meme]:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            if path.is_dir() and not path.is_symlink():
                yield from self._folder_memes(path)
            elif path.suffix.lower() not in _NOT_IMAGES:
                yield Meme(path.relative_to(self.path).as_posix(), path, None)

    def _file_memes(self) -> Iterator[Meme]:
        unseen = {name for role in _USUAL_COLUMNS if (name := getattr(self.columns, role))}
        for line, record in read_records(self.path, _accepted_keys(self.columns, "image")):
            unseen = {name for name in unseen if column_key(name) not in map(column_key, record)}
            try:
                yield read_meme(record, self.columns, self.path.parent, line)
            except ValueError as error:
                raise ManifestError(f"{self.path}, line {line}: {error}") from error
        if unseen:
            raise ManifestError(f"{self.path} has no column {unseen.pop()!r}")


def read_meme(record: Record, columns: Columns, folder: Path, line: int = 0) -> Meme:
    values = {role: record[name] for role, name in find_columns(columns, tuple(record)).items()}
    for role in ("image", "caption", "id"):
        if isinstance(values.get(role), list | dict | bool):
            raise ValueError(f"the {role} must be text, not {type(values[role]).__name__}")
    name = "" if values["image"] is None else str(values["image"]).strip()
    caption, identity = values.get("caption"), values.get("id")
    return Meme(
        id=name if identity is None else identity if isinstance(identity, int) else str(identity).strip(),
        image=folder / name.replace("\\", "/"),
        caption=None if caption is None else str(caption),
        label=values.get("label", record.get("gold_hate")),  # the Hateful Memes fine-grained files have only that
        line=line,
        fields=record,
    )


Memes = str | os.PathLike[str] | Manifest


def as_manifest(memes: Memes) -> Manifest:
    return memes if isinstance(memes, Manifest) else Manifest(memes)


def warn_of_ocr(path: str | os.PathLike[str]) -> None:
    log.warning("%s has no captions, so OCR reads them. If it has, name them with --caption-column", path)


def _accepted_keys(columns: Columns, role: str) -> list[str]:
    chosen = getattr(columns, role)
    return [column_key(name) for name in ((chosen,) if chosen else _USUAL_COLUMNS[role])]


@lru_cache(maxsize=64)
def find_columns(columns: Columns, names: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for role in _USUAL_COLUMNS:
        match [name for name in names if column_key(name) in _accepted_keys(columns, role)]:
            case [name]:
                found[role] = name
            case [first, second, *_]:
                raise ValueError(f"both {first!r} and {second!r} could be the {role}: choose with --{role}-column")
    if "image" not in found:
        raise ValueError(f"no image column among {list(names)}: name it with --image-column")
    return found
