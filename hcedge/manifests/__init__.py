"""Lists of memes: a manifest file or a folder of images."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.arrays import Flags
from hcedge.errors import ManifestError
from hcedge.host.progress import log
from hcedge.manifests.labels import read_labels
from hcedge.manifests.records import Record, read_records
from hcedge.manifests.tables import column_key

_USUAL_COLUMNS = {
    "image": ("img", "image", "file_name", "image_path", "img_path", "image_name"),
    "caption": ("text", "caption"),
    "label": ("label", "labels"),
    "id": ("id",),
}
# Every other file in a folder is scored or reported, whatever its name, so no meme is passed over in silence.
_NOTES = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".md", ".db", ".ini", ".xmp")
_NOT_IMAGES = (*_NOTES, ".unfinished", ".partial")  # A run that writes results leaves the last two beside them.
_METADATA_FILES = ("metadata.jsonl", "metadata.csv")  # Hugging Face's image folders have one.
_SAMPLED_ROWS = 100
# A sentence has three words, or six characters of a script that has no spaces.
_SENTENCE = re.compile(r"\w\S*\s+\S+\s+\S*\w|[\u0e00-\u0eff\u3040-\u9fff]{6}")


@dataclass(frozen=True)
class Meme:
    id: str | int
    image: Path | bytes
    caption: str | None
    label: Any = None
    """The label as it was written. `Manifest.truth` interprets it."""
    line: int = 0
    fields: Record = field(default_factory=dict, compare=False)
    """Every column of the row, as it was written."""
    source: Path | None = field(default=None, compare=False)
    """The metadata file that has the row, for a meme that was found in a folder."""

    def value(self, column: str) -> Any:
        """Return the row's value in a column, however its name is spelt, or None."""
        return next((value for name, value in self.fields.items() if column_key(name) == column_key(column)), None)


@dataclass(frozen=True)
class Columns:
    """How to read a manifest: column names that are not the usual ones, and the label names of each class."""

    image: str | None = None
    caption: str | None = None
    label: str | None = None
    id: str | None = None
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    image_root: str | os.PathLike[str] | None = None
    """The folder that the images' names are relative to. By default, it is the manifest's own."""

    def __post_init__(self) -> None:
        if self.image_root is not None:
            if not Path(self.image_root).is_dir():
                raise ManifestError(f"the image root {self.image_root} is not a folder")
            object.__setattr__(self, "image_root", Path(self.image_root).absolute())  # Ray's workers start elsewhere.


class Manifest:
    """A list of memes that is read afresh from disk on each pass, so memory does not grow with its length.

    `len` makes one pass, and so finds a malformed line before any long work. `output` names a file that results are
    being written to, which is not a meme even if it lies in the folder.
    """

    def __init__(
        self, path: str | os.PathLike[str], columns: Columns | None = None, *, output: Path | None = None
    ) -> None:
        self.path, self.output, self.columns = Path(path), output, columns or Columns()
        if not (self.path.is_file() or self.path.is_dir()):
            cause = "is a pipe or device: save it to a file first" if self.path.exists() else "does not exist"
            raise ManifestError(f"{path} {cause}")

    def __iter__(self) -> Iterator[Meme]:
        return self._folder_memes(self.path, set()) if self.path.is_dir() else self._file_memes(self.path)

    def __len__(self) -> int:
        return self._count

    def pairs(self) -> Iterator[tuple[Path | bytes, str | None]]:
        """Yield each image with its caption, as `Classifier.predict_many` takes them."""
        return ((meme.image, meme.caption) for meme in self)

    def truth(self) -> Flags:
        """Return whether each meme is labelled as hateful."""
        labels = ((self.where(meme), meme.label) for meme in self)
        return np.fromiter(read_labels(labels, self.columns.positive, self.columns.negative), bool, len(self))

    def with_images(self) -> "Manifest":
        """Return this manifest, or refuse it if not one of its images is there, before a model is loaded for it."""
        if problem := self.describe_missing_images():
            raise ManifestError(problem)
        return self

    def describe_missing_images(self) -> str | None:
        """Say so if every image is missing, which means that the names start from another folder."""
        if not len(self) or any(os.path.lexists(meme.image) for meme in self):
            return None
        return (
            f"none of the images in {self.path} is there, such as {next(iter(self)).image!s}. "
            "Give the folder that their names start from with --image-root"
        )

    def where(self, meme: Meme) -> str:
        """Return the meme's place for an error message."""
        return f"{meme.source or self.path}, line {meme.line}" if meme.line else str(meme.image)

    @cached_property
    def _count(self) -> int:
        captioned = Counter(meme.caption is not None for meme in self)
        if not captioned:
            raise ManifestError(f"{self.path} lists no memes")
        if self.path.is_file() and not captioned[True]:
            warn_of_ocr(self.path, (meme.fields for meme in self), self.columns)
        return captioned.total()

    def _folder_memes(self, folder: Path, described: set[Path]) -> Iterator[Meme]:
        """Yield the memes that the folder's metadata file describes, and then every other file under it."""
        paths = [path for path in sorted(folder.iterdir()) if not is_passed_over(path, self.output)]
        metadata = [path for path in paths if path.name in _METADATA_FILES]
        if len(metadata) > 1:
            raise ManifestError(f"{folder} has both {' and '.join(_METADATA_FILES)}: give one of them in its place")
        for file in metadata:
            for meme in self._file_memes(file):
                described.add(Path(os.path.normpath(os.fsdecode(meme.image))))
                place = (folder.relative_to(self.path) / str(meme.id)).as_posix()  # Subfolders often repeat file names.
                has_id = "id" in find_columns(self.columns, tuple(meme.fields))
                yield replace(meme, id=meme.id if has_id else place, source=file)
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                yield from self._folder_memes(path, described)
            elif path.suffix.lower() not in _NOT_IMAGES and Path(os.path.normpath(path)) not in described:
                yield Meme(path.relative_to(self.path).as_posix(), path, None)

    def _file_memes(self, path: Path) -> Iterator[Meme]:
        unseen = {name for role in _USUAL_COLUMNS if (name := getattr(self.columns, role))}
        for line, record in read_records(path, _accepted_keys(self.columns, "image")):
            unseen = {name for name in unseen if column_key(name) not in map(column_key, record)}
            try:
                yield read_meme(record, self.columns, path.parent, line)
            except ValueError as error:
                raise ManifestError(f"{path}, line {line}: {error}") from error
        if unseen:
            raise ManifestError(f"{path} has no column {unseen.pop()!r}")


def read_meme(record: Record, columns: Columns, folder: Path, line: int = 0) -> Meme:
    """Build a meme from a row of a manifest in `folder`. Raises `ValueError` if the row does not fit the columns."""
    values = {role: record[name] for role, name in find_columns(columns, tuple(record)).items()}
    for role in ("image", "caption", "id"):
        if isinstance(values.get(role), list | dict | bool):
            raise ValueError(f"the {role} must be text, not {type(values[role]).__name__}")
    name = "" if values["image"] is None else str(values["image"]).strip()
    caption, identity = values.get("caption"), values.get("id")
    return Meme(
        id=name if identity is None else identity if isinstance(identity, int) else str(identity).strip(),
        image=_locate(Path(columns.image_root) if columns.image_root else folder, name.replace("\\", "/")),
        caption=None if caption is None else str(caption),
        label=values.get("label", record.get("gold_hate")),  # Hateful Memes' fine-grained files have only that.
        line=line,
        fields=record,
    )


def _locate(folder: Path, name: str) -> Path:
    """Join the name to the folder, in the Unicode normalisation that is on disk. macOS stores "é" as two characters."""
    path = folder / name
    if name.isascii() or os.path.lexists(path):
        return path
    found = folder
    for part in Path(name).parts:
        spellings = (found / unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
        found = next(filter(os.path.lexists, (found / part, *spellings)), found / part)
    return found


Memes = str | os.PathLike[str] | Manifest


def as_manifest(memes: Memes) -> Manifest:
    return memes if isinstance(memes, Manifest) else Manifest(memes)


def is_passed_over(path: Path, output: Path | None) -> bool:
    """Tell whether a file in a folder of memes is hidden, or is the one that the results go to."""
    is_output = output is not None and path.name == output.name and path.resolve() == output.resolve()
    return is_output or path.name.startswith(".") or path.name == "__MACOSX"


def warn_of_ocr(path: str | os.PathLike[str], records: Iterable[Record], columns: Columns) -> None:
    """Warn that a manifest has no captions, and name any unused column that is mostly sentences."""
    cells = [
        (name, bool(_SENTENCE.search(value[:200])))
        for record in islice(records, _SAMPLED_ROWS)
        for name, value in record.items()
        if isinstance(value, str) and value and name not in find_columns(columns, tuple(record)).values()
    ]
    counts = Counter(cells)
    names = [repr(name) for name, is_sentence in counts if is_sentence and counts[name, True] >= counts[name, False]]
    sentences = f"There are sentences in {' and '.join(names)}. If they are the memes' own lettering"
    found = sentences if names else "If it has"
    log.warning("%s has no captions, so OCR reads them. %s, name the column with --caption-column", path, found)


def _accepted_keys(columns: Columns, role: str) -> list[str]:
    chosen = getattr(columns, role)
    return [column_key(name) for name in ((chosen,) if chosen else _USUAL_COLUMNS[role])]


@lru_cache(maxsize=64)
def find_columns(columns: Columns, names: tuple[str, ...]) -> dict[str, str]:
    """Return which of `names` is the image, the caption, the label and the id, for those that are there."""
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
