"""Exporting a file of known memes, and importing an export or a partner's list of PDQ hashes.

An export is JSON Lines: a header with the feature space and the digest, and then each line of the history.
"""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from hcedge.errors import KnownError
from hcedge.host.files import check_free, partial_path, whole_file
from hcedge.host.progress import log
from hcedge.inference.known import format1, outline, pdq, seal, storage
from hcedge.inference.known.codes import CODE_BITS
from hcedge.inference.known.evidence import Evidence, decode, encode
from hcedge.inference.known.memes import adopt_space
from hcedge.inference.known.record import (
    FORMAT_VERSION,
    Entry,
    Event,
    Record,
    Space,
    create_file,
    transaction,
    unless_damaged,
)

_PDQ_HASH = re.compile(r"(?<![0-9a-z])[0-9a-f]{64}(?![0-9a-z])")
_FilePath = str | os.PathLike[str]
_Parsed = TypeVar("_Parsed")


class _Header(msgspec.Struct, tag_field="kind", tag="hcedge known memes"):
    format: int
    digest: str
    lines: int
    backbone: str = ""
    towers: str = ""
    common: bytes = b""


class _Line(msgspec.Struct, omit_defaults=True):
    event: Event
    evidence: Evidence | None = None


def history(known: _FilePath) -> Iterator[Event]:
    """Yield every line of the history. Each page has a transaction of its own, so a slow reader holds nothing."""
    after = 0
    while True:
        with transaction(known) as record:
            if not (page := list(record.events(after, 1000))):
                return
        yield from page
        after = page[-1].number


def summary(known: _FilePath) -> tuple[int, str]:
    """Return the number of decisions in force, and their digest."""
    with transaction(known) as record:
        return record.count(), record.digest()


def export_known(
    known: _FilePath, output: _FilePath | BinaryIO, *, only_pdq: bool = False, overwrite: bool = False
) -> None:
    """Write the whole file as JSON Lines, or only its PDQ hashes, to a binary stream or to an owner-only file."""
    write = _write_hashes if only_pdq else _write_lines
    if not isinstance(output, str | os.PathLike):
        return write(known, output)
    if Path(output).resolve() == Path(known).resolve():
        raise KnownError(f"{output} is the file of known memes itself: choose another name")
    check_free(Path(output), overwrite=overwrite)
    with whole_file(Path(output)) as file:
        Path(file.name).chmod(storage.OWNER_ONLY)
        return write(known, file)


def _write_lines(known: _FilePath, output: BinaryIO) -> None:
    with transaction(known) as record:
        header = _Header(FORMAT_VERSION, record.digest(), sum(1 for _ in record.events()))
        if space := record.space():
            header.backbone, header.towers, header.common = space.backbone, space.towers, encode(space.common)
        output.write(msgspec.json.encode(header) + b"\n")
        output.writelines(msgspec.json.encode(_Line(*entry)) + b"\n" for entry in record.entries())


def _write_hashes(known: _FilePath, output: BinaryIO) -> None:
    """Write the PDQ hashes of the blocked memes, one on each line. A picture that was allowed later is left out."""
    pdq.library()
    last = {event.file_hash or event.meme: event for event in history(known) if event.in_force}
    hashes = [event.pdq for event in last.values() if event.label]
    output.writelines(f"{value}\n".encode() for value in dict.fromkeys(hashes) if value)
    if missing := hashes.count(None):
        log.warning(
            "%d blocked memes have no PDQ hash. They are clips, too plain, blocked only with a caption, or were "
            "remembered without the pdq extra",
            missing,
        )


def import_known(
    source: _FilePath, known: _FilePath, *, moderator: str | None = None, reason: str | None = None
) -> int:
    """Add an export or a list of PDQ hashes to a file of known memes, whole or not at all. Return the new lines' count.

    `moderator` and `reason` are recorded with PDQ hashes. The lines of an export keep their own.
    """
    with _opened(source) as lines:
        is_export = next(lines, (0, ""))[1].startswith("{")
    if is_export:
        return import_entries(*read_export(source), source, known)
    with _filling(Path(known)) as record:
        return _add_hashes(Path(source), record, moderator, reason)


def read_export(source: _FilePath) -> tuple[Space | None, Iterator[Entry]]:
    """Return an export's feature space, and its entries."""
    with _opened(source) as lines:
        header = _parse(source, *next(lines, (1, "")), _Header)
    if header.format > FORMAT_VERSION:
        raise KnownError(f"{source} has format {header.format}, and this hcedge reads {FORMAT_VERSION}: upgrade hcedge")

    def entries() -> Iterator[Entry]:
        count = 0
        with _opened(source) as lines:
            next(lines)
            for number, text in lines:
                line, count = _parse(source, number, text, _Line), count + 1
                yield line.event, line.evidence
        if count != header.lines:
            raise KnownError(f"{source} has {count} of the {header.lines} lines that it was exported with")

    with unless_damaged(source):
        return Space(header.backbone, header.towers, decode(header.common)) if header.towers else None, entries()


def import_entries(space: Space | None, entries: Iterable[Entry], source: _FilePath, known: _FilePath) -> int:
    """Add the lines that the file lacks. A line ends only the decisions that it ended in the file it came from."""
    added, ending = 0, dict[int, list[int]]()
    with _filling(Path(known)) as record, unless_damaged(source):
        space = space and adopt_space(record, space, Path(known))
        for event, evidence in entries:
            if (number := record.number(event.uid)) is None:
                _check(event, evidence, space)
                number = record.add(event, evidence, space.common if space else None)
                added += 1
            for ended in ending.pop(event.number, ()):
                record.end(ended, number, erase=event.action == "forgotten")
            if event.ended_by:
                ending.setdefault(event.ended_by, []).append(number)
    return added


def _check(event: Event, evidence: Evidence | None, space: Space | None) -> None:
    """An entry that could not be compared would stop all scoring, so it must not get in."""
    if evidence is None:
        if event.in_force and not (event.label and _PDQ_HASH.fullmatch(event.pdq or "") and pdq.library()):
            raise ValueError(f"{event.id!r} has neither evidence nor a PDQ hash")
        return
    scenes = len(decode(evidence.features, len(space.common))) if space and event.in_force else 0
    if not scenes or (evidence.outlines is not None and len(outline.unpack(evidence.outlines)) != scenes):
        raise ValueError(f"the scenes of {event.id!r} do not fit its features")
    if evidence.outline_code is not None and 8 * len(evidence.outline_code) != CODE_BITS:
        raise ValueError(f"the code of {event.id!r} has the wrong length")
    if evidence.seal is not None:
        seal.unpack(evidence.seal)
    if evidence.sketch is not None:
        decode(evidence.sketch, *format1.SKETCH_SHAPE)


def _add_hashes(source: Path, record: Record, moderator: str | None, reason: str | None) -> int:
    """Each line holds one hash, alone or among other columns. The first line may be a header."""
    pdq.library()
    added, found = 0, False
    with _opened(source) as lines:
        for place, (number, text) in enumerate(line for line in lines if not line[1].startswith("#")):
            hashes = set(_PDQ_HASH.findall(text.lower()))
            if len(hashes) > 1 or (place and not hashes):
                raise KnownError(f"{source}, line {number}: expected one PDQ hash of 64 hexadecimal digits")
            for value in hashes:
                found = True
                # A hash that a moderator has forgotten stays so when the partner's next list comes.
                if not record.with_id(name := f"pdq:{hashlib.sha256(value.encode()).hexdigest()[:16]}"):
                    record.add(Event(0, "blocked", name, moderator, reason, source.name, pdq=value, meme=value))
                    added += 1
    if not found:
        raise KnownError(f"{source} is neither an export of known memes nor a list of PDQ hashes")
    return added


@contextmanager
def _filling(path: Path) -> Iterator[Record]:
    """Write to the file. A new one appears only once it is full, so that no process starts on an empty one."""
    if not storage.is_new(path):
        with transaction(path, write=True) as record:
            yield record
        return
    with partial_path(path) as partial:
        create_file(partial)
        with transaction(partial, write=True) as record:
            yield record
        os.link(partial, path)  # Unlike a rename, this fails if another process has created the file meanwhile.
    storage.mark_as_used(path)


@contextmanager
def _opened(source: _FilePath) -> Iterator[Iterator[tuple[int, str]]]:
    """Provide the lines that are not blank, with their numbers. PowerShell's `>` writes UTF-16."""
    with Path(source).open("rb") as start:
        encoding = "utf-16" if start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    with Path(source).open(encoding=encoding, errors="replace") as file:
        yield ((number, text) for number, line in enumerate(file, start=1) if (text := line.strip()))


def _parse(source: _FilePath, number: int, text: str, kind: type[_Parsed]) -> _Parsed:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise KnownError(f"{source}, line {number} is not part of an export of known memes: {error}") from error
