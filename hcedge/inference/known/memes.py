"""Remembering, finding and forgetting memes."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hcedge.arrays import Floats
from hcedge.errors import InputError, KnownError, MissingExtraError
from hcedge.inference.known import matching, pdq, storage
from hcedge.inference.known.codes import CODE_BITS
from hcedge.inference.known.evidence import ALLOWED, BLOCKED, Query, decode, directions, project
from hcedge.inference.known.index import Index
from hcedge.inference.known.record import (
    KINDS_OF_CODE,
    MEME_CODE,
    OUTLINE_CODE,
    PDQ_CODE,
    Entry,
    Event,
    Record,
    Space,
    create_file,
    storable,
    transaction,
    unless_damaged,
)
from hcedge.inference.prediction import Match
from hcedge.inference.towers import Features
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

MAX_ID_CHARACTERS = 1024
MAX_NOTE_CHARACTERS = 4096

_DEFAULT_ID_CHARACTERS = 16
_SIMILARITY_DECIMALS = 4

# How many bits each search scans. A copy's outline code is nearly the original's, and any of PDQ's bits may change.
_MEME_BITS, _OUTLINE_BITS, _PDQ_BITS = 31, 15, 63
_NEAREST = 16
_DUPLICATE = 0.83  # The latest entries with this cosine are compared too, because the latest decides.
# Without words in its favour, an entry is laid over the upload only if it is among the very nearest in one respect.
_LIKELY = 2
_LIKELY_OUTLINE, _LIKELY_FEATURES = 0.65, 0.65


@dataclass(frozen=True)
class Neighbour(Match):
    """A known meme that is near another, and need not match it."""

    shared_words: float
    """The share of its caption's letter trigrams that the other meme has too."""


@dataclass(frozen=True)
class _View:
    """The file's indexes as of one state. A lookup that finds a later state makes a new view, and needs no lock."""

    common: Floats
    stamp: str = ""
    last: int = 0
    last_uid: str | None = None
    indexes: Sequence[Index] = field(default_factory=lambda: [Index() for _ in KINDS_OF_CODE])


class KnownMemes:
    """A file of known memes. Any number of threads and processes may share it, and each call sees the latest writes.

    Args:
        space: The towers that compute the features. An existing file must have been made with the same ones.
        preprocessor: It decodes or reads an upload again, where a comparison needs that.
        create: Whether to create a missing file. One that has been deleted is never created again.
    """

    def __init__(
        self, path: str | os.PathLike[str], space: Space, preprocessor: Preprocessor, *, create: bool = True
    ) -> None:
        self.path, self._space, self._preprocessor = Path(path).absolute(), space, preprocessor
        self._view, self._digest = _View(space.common), ("", "")
        self.created = create and create_file(self.path)
        self.check()
        storage.mark_as_used(self.path)

    def __len__(self) -> int:
        """The number of decisions in force."""
        with transaction(self.path) as record:
            return record.count()

    def __bool__(self) -> bool:
        """An empty file is still a file, and asking must not cost a count of its rows."""
        return True

    def check(self) -> None:
        """Raise `KnownError` if the file is gone or cannot be used."""
        view = self._view
        with unless_damaged(self.path), transaction(self.path) as record:
            self._catch_up(view, record)

    def listing(self, after: int = 0, limit: int | None = None) -> list[Event]:
        """Return the lines of the history whose `number` is above `after`, in rising order."""
        with transaction(self.path) as record:
            return list(record.events(after, limit))

    def digest(self) -> str:
        """Return a hash of the decisions in force, which is equal on replicas that agree."""
        with transaction(self.path) as record:
            if (known := self._digest)[0] != record.stamp:
                known = self._digest = record.stamp, record.digest()
        return known[1]

    def remember(self, entries: Sequence[Entry]) -> None:
        """Record decisions in one transaction. Each replaces an earlier one with its id on the same meme."""
        with transaction(self.path, write=True) as record:
            common = adopt_space(record, self._space, self.path).common
            for event, evidence in entries:
                replaced = [old for old in record.with_id(event.id) if old.in_force and old.meme == event.meme]
                number = record.add(event, evidence, common)
                for old in replaced:
                    record.end(old.number, number, erase=False)

    def match(self, memes: Sequence[PreparedMeme], features: Sequence[Features]) -> list[Match | None]:
        return [self.find(Query(*meme, self._preprocessor)) for meme in zip(memes, features, strict=True)]

    def find(self, query: Query) -> Match | None:
        """Return the last decision that applies to the meme."""
        with unless_damaged(self.path):
            entries, cosines, likely = self._candidates(query)
            for event, evidence in reversed(entries):
                found = cosines[event.number]
                if evidence is None or matching.applies(
                    event, evidence, query, found, is_likely=event.number in likely
                ):
                    return Match(event.id, event.label, _similarity(found))
        return None

    def nearest(self, query: Query, count: int) -> list[Neighbour]:
        """Return the known memes that are most like this one in picture and words, whether they match or not."""
        with unless_damaged(self.path):
            entries, cosines, _ = self._candidates(query)
        neighbours = []
        for event, _ in entries:
            words = event.words(read=query.is_read)
            shared = words.share_in(query.caption) if words.letters else float(not query.caption.letters)
            neighbours.append(Neighbour(event.id, event.label, _similarity(cosines[event.number]), shared))
        return sorted(neighbours, key=lambda found: found.similarity + found.shared_words, reverse=True)[:count]

    def _candidates(self, query: Query) -> tuple[list[Entry], dict[int, Floats], set[int]]:
        """Return the entries to compare, each one's cosines with the upload's pictures, and the likeliest of them."""
        view = self._view  # It is taken first, so that it cannot be newer than what the transaction sees.
        with transaction(self.path) as record:
            view = self._catch_up(view, record)
            if not any(index.blocks for index in view.indexes):
                return [], {}, set()
            numbers, likely = _shortlist(view, query)
            cosines = _listed_hashes(view.indexes[PDQ_CODE], query)
            numbers |= {*likely, *cosines, *record.with_file(query.file_hash(), _NEAREST)}
            entries = list(record.entries(list(numbers)))
        stored = {event.number: decode(kept.features, len(view.common)) for event, kept in entries if kept}
        if stored:
            rows = (directions(features, view.common) for features in (np.vstack([*stored.values()]), query.features))
            together = np.einsum("sf,pf->sp", *rows)  # A matrix product could wake BLAS's threads.
            starts = np.cumsum([0, *map(len, stored.values())])
            cosines |= {number: together[starts[row] : starts[row + 1]] for row, number in enumerate(stored)}
            likely |= _best(
                np.array(list(stored)), np.maximum.reduceat(together.max(axis=1), starts[:-1]), _LIKELY_FEATURES
            )
        return [entry for entry in entries if entry[0].number in cosines], cosines, likely

    def _catch_up(self, view: _View, record: Record) -> _View:
        if record.stamp == view.stamp:
            return view
        common = (_matching_space(record, self._space, self.path) or self._space).common
        # The history only grows. If it lacks the last line that was indexed, another file has taken the path.
        if record.uid(view.last) != view.last_uid or not record.has_history:
            view = _View(common)
        ended, last = record.ended_after(view.last) if view.last else [], record.last_number()
        indexes = [view.indexes[kind].updated(record.codes_after(view.last, kind), ended) for kind in KINDS_OF_CODE]
        if indexes[PDQ_CODE].blocks:
            try:
                pdq.library()
            except MissingExtraError as error:
                raise KnownError(f"{self.path} holds PDQ hashes", remedy=str(error)) from error
        self._view = view = _View(common, record.stamp, last, record.uid(last), indexes)
        return view


def decide(
    query: Query,
    label: int,
    id: str | int | None = None,
    *,
    moderator: str | None = None,
    reason: str | None = None,
    source: str | None = None,
) -> Entry:
    """Turn a moderator's decision about a meme into an entry, without recording it yet."""
    if label not in (ALLOWED, BLOCKED):
        raise InputError(f"a label is 1 to block a meme or 0 to allow it, not {label!r}", code="wrong_call")
    if id is not None and not 0 < len(storable(id)) <= MAX_ID_CHARACTERS:
        raise InputError(f"an id has from 1 to {MAX_ID_CHARACTERS} characters", code="wrong_call")
    _check_notes(moderator=moderator, reason=reason, source=source)
    caption, lettering = None if query.is_read else query.caption.text, query.lettering()
    image = query.file_hash() or hashlib.sha256(query.meme.pixels.tobytes()).hexdigest()
    meme = hashlib.sha256(f"{image} {caption or ''}".encode()).hexdigest()[:32]
    name = meme[:_DEFAULT_ID_CHARACTERS] if id is None else storable(id)
    event = Event(0, "blocked" if label else "allowed", name, moderator, reason, source, query.file_hash())
    event = replace(event, caption=caption, lettering=lettering.text if lettering else None, meme=meme)
    evidence = query.evidence(label)
    # A partner matches the picture alone, so only a block that holds for the picture alone gets a hash to share.
    with suppress(MissingExtraError):
        if label and not evidence.needs_caption and pdq.library() and query.still():
            event = replace(event, pdq=pdq.compute(query.frames()[0].flat))
    return event, evidence


def forget(
    ids: str | int | Iterable[str | int],
    known: str | os.PathLike[str],
    *,
    moderator: str | None = None,
    reason: str | None = None,
) -> list[str]:
    """Take back and erase the decisions with these ids, and return the ids that were there."""
    _check_notes(moderator=moderator, reason=reason)
    forgotten = []
    with transaction(known, write=True) as record:
        for name in map(storable, [ids] if isinstance(ids, str | int) else ids):
            if decisions := [event for event in record.with_id(name) if event.meme]:
                number = record.add(Event(0, "forgotten", name, moderator, reason))
                for event in decisions:
                    record.end(event.number, number, erase=True)
                forgotten.append(name)
    return forgotten


def adopt_space(record: Record, space: Space, path: Path) -> Space:
    """Return the file's feature space, which becomes this one if it has none yet."""
    if _matching_space(record, space, path) is None:
        record.set_space(space)
    return record.space() or space


def _matching_space(record: Record, space: Space, path: Path) -> Space | None:
    if (own := record.space()) is not None and own.towers != space.towers:
        raise KnownError(
            f"{path} was made with another backbone ({own.backbone}, weights {own.towers[:8]}) than "
            f"{space.backbone} with weights {space.towers[:8]}, and their features cannot be compared",
            remedy="Export it, and fill a new file with `hcedge known import --bundle BUNDLE --images FOLDER`",
        )
    return own


def _shortlist(view: _View, query: Query) -> tuple[set[int], set[int]]:
    """Return the entries that are nearest in features and words, and those that are nearest in outline."""
    numbers, cosines = view.indexes[MEME_CODE].search(project(query.features, query.caption, view.common), _MEME_BITS)
    nearest = {*numbers[cosines.argsort()[-_NEAREST:]].tolist(), *numbers[cosines > _DUPLICATE][-_NEAREST:].tolist()}
    likely: set[int] = set()
    for picture in query.pictures() if view.indexes[OUTLINE_CODE].blocks else ():
        likely |= _best(*view.indexes[OUTLINE_CODE].search(picture.projections(), _OUTLINE_BITS), _LIKELY_OUTLINE)
    return nearest, likely


def _listed_hashes(index: Index, query: Query) -> dict[int, Floats]:
    """Return the latest imported PDQ hash that each frame matches in each orientation, with the two hashes' cosine."""
    found = {}
    for frame in query.frames() if index.blocks else ():
        for bits in pdq.orientations(frame.flat):
            numbers, cosines = index.search(bits, _PDQ_BITS)
            for row in np.flatnonzero(cosines >= 1 - 2 * pdq.MOST_BITS_CHANGED / CODE_BITS)[-1:]:
                found[int(numbers[row])] = cosines[row : row + 1]
    return found


def _best(numbers: NDArray[np.int64], cosines: Floats, least: float) -> set[int]:
    """Of entries that are equally near, the latest are taken."""
    return {int(numbers[row]) for row in cosines.argsort(kind="stable")[-_LIKELY:] if cosines[row] >= least}


def _similarity(cosines: Floats) -> float:
    return round(float(cosines.max().clip(-1, 1)), _SIMILARITY_DECIMALS)


def _check_notes(**notes: str | None) -> None:
    for name, text in notes.items():
        if text is not None and not (isinstance(text, str) and len(text) <= MAX_NOTE_CHARACTERS):
            raise InputError(f"a {name} is a text of at most {MAX_NOTE_CHARACTERS} characters", code="wrong_call")
