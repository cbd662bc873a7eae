"""Remembering, finding and forgetting memes."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from hcedge.arrays import Pixels
from hcedge.bundle.baseline import unit_length
from hcedge.errors import InputError, KnownError
from hcedge.inference.known import matching
from hcedge.inference.known.index import Index
from hcedge.inference.known.record import Entry, Record, Space, create, transaction
from hcedge.inference.known.signature import Caption, Signature, directions, sketch
from hcedge.inference.prediction import Match
from hcedge.inference.towers import Features
from hcedge.inputs import captions
from hcedge.inputs.preprocessing import PreparedMeme

MAX_ID_CHARACTERS = 1024

_ALLOWED, _BLOCKED = 0, 1
_DEFAULT_ID_BYTES = 8
_SIMILARITY_DECIMALS = 4


@dataclass(frozen=True)
class Decision:
    """A moderator's decision about a meme that has been through the towers."""

    label: int
    """1 blocks the meme and 0 allows it."""
    meme: PreparedMeme
    features: Features
    id: str | int | None = None
    """The name that matches report and that `forget` takes. By default it is derived from the meme."""
    other_decodings: Sequence[Pixels] = ()
    """The meme's pixels as other variants decode them, which an allowance covers too."""

    def __post_init__(self) -> None:
        if self.label not in (_ALLOWED, _BLOCKED):
            raise InputError(f"a label is 1 to block a meme or 0 to allow it, not {self.label!r}")
        if self.id is not None and not 0 < len(_id_text(self.id)) <= MAX_ID_CHARACTERS:
            raise InputError(f"an id has from 1 to {MAX_ID_CHARACTERS} characters")


@dataclass(frozen=True)
class Neighbour(Match):
    """A known meme that is near another, and need not match it."""

    shared_words: float
    """The share of its caption's letter trigrams that the other meme has too."""


class KnownMemes:
    """A file of known memes. Any number of threads and processes may share it, and each call sees the latest writes.

    Args:
        path: The file, which is created if it is missing.
        space: The towers that compute the features. An existing file must have been made with the same ones.
    """

    def __init__(self, path: str | os.PathLike[str], space: Space) -> None:
        self.path = Path(path).absolute()
        self._space, self._index, self._indexed = space, Index(), 0
        self._last_code: bytes | None = None
        self.created = create(self.path, space)
        with transaction(self.path) as record:
            self._catch_up(record)

    def __len__(self) -> int:
        with transaction(self.path) as record:
            return record.count()

    def __bool__(self) -> bool:
        """An empty file is still a file, and asking must not cost a count of its rows."""
        return True

    def remember(self, decisions: Iterable[Decision]) -> list[str]:
        """Record the decisions in one transaction, and return their ids once they are on the disk."""
        entries = list(map(_entry, decisions))  # Producing a decision may take a lookup, so no lock is held yet.
        with transaction(self.path, write=True) as record:
            self._catch_up(record)
            for entry in entries:
                record.add(entry, np.packbits(entry.signature.projections(self._space.common) > 0).tobytes())
        return [entry.id for entry in entries]

    def match(self, memes: Sequence[PreparedMeme], features: Sequence[Features]) -> list[Match | None]:
        """For each meme, return the last decision that applies to it."""
        return [_last_match(meme, *self._candidates(meme, row)) for meme, row in zip(memes, features, strict=True)]

    def nearest(self, meme: PreparedMeme, features: Features, count: int) -> list[Neighbour]:
        """Return the known memes that are most like this one in picture and words, whether they match or not."""
        caption, candidates = self._candidates(meme, features)
        neighbours = [
            Neighbour(entry.id, entry.label, similarity, matching.shared_words(entry.signature.caption, caption))
            for entry, similarity in candidates
        ]
        return sorted(neighbours, key=lambda found: found.similarity + found.shared_words, reverse=True)[:count]

    def _catch_up(self, record: Record) -> None:
        """Index what has been written since the last call. An open record keeps other threads out."""
        space, last = record.space(), record.last_number()
        if space.towers != self._space.towers:
            raise KnownError(
                f"{self.path} was made with another backbone ({space.backbone}, weights {space.towers[:8]}) than this "
                f"bundle's ({self._space.backbone}, weights {self._space.towers[:8]}), and their features cannot be "
                "compared. Run `hcedge remember` on the memes again, into a new file"
            )
        # Another file may have taken the path: a new one, an older copy, or a copy that has had other writes.
        diverged = last < self._indexed or record.code(self._indexed) not in (None, self._last_code)
        if space.uuid != self._space.uuid or diverged or not self._indexed:
            self._space, self._index, self._indexed = space, Index(), 0
        if last > self._indexed:
            for rows in record.codes_after(self._indexed):
                self._index.add(rows)
            self._indexed, self._last_code = last, record.code(last)

    def _candidates(self, meme: PreparedMeme, features: Features) -> tuple[Caption, list[tuple[Entry, float]]]:
        """Return the meme's caption, and the entries to compare, latest first, each with its pictures' best cosine."""
        signature = signature_of(meme, features)
        with transaction(self.path) as record:
            while True:
                self._catch_up(record)
                common = self._space.common
                numbers = self._index.shortlist(signature.projections(common))
                if len(entries := record.entries(numbers, len(common))) == len(numbers):
                    break
                self._indexed = 0  # A forgotten entry has turned up, so the index is built again.
        own = directions(signature.features, common).T
        cosines = [min(float((directions(entry.signature.features, common) @ own).max()), 1) for entry in entries]
        return signature.caption, list(zip(entries, cosines, strict=True))


def forget(ids: str | int | Iterable[str | int], known: str | os.PathLike[str]) -> list[str]:
    """Remove the decisions with these ids from a file of known memes, and return the ids that were there."""
    names = list(map(_id_text, [ids] if isinstance(ids, str | int) else ids))
    with transaction(Path(known), write=True) as record:
        return [name for name in names if record.remove(name)]


def signature_of(meme: PreparedMeme, features: Features) -> Signature:
    caption = Caption(captions.clean(meme.caption, repair=True), read=meme.ocr_text is not None)
    return Signature(unit_length(features.image), caption)


def _entry(decision: Decision) -> Entry:
    """Keep only the first view of each frame, which is the likeliest picture.

    A later view may be a whole screenshot, which resembles every other screenshot of the same app.
    """
    whole = signature_of(decision.meme, decision.features)
    _, firsts = np.unique(decision.meme.frame_numbers, return_index=True)
    signature = Signature(whole.features[firsts], whole.caption)
    name = _default_id(signature) if decision.id is None else _id_text(decision.id)
    if decision.label == _BLOCKED:
        return Entry(name, _BLOCKED, signature)
    return Entry(name, _ALLOWED, signature, sketch(np.concatenate([decision.meme.pixels, *decision.other_decodings])))


def _last_match(meme: PreparedMeme, caption: Caption, candidates: Sequence[tuple[Entry, float]]) -> Match | None:
    pixels = cache(lambda: sketch(meme.pixels))
    for entry, similarity in candidates:
        known = entry.signature.caption
        if entry.sketch is None:
            matches = matching.is_copy(similarity, known, caption)
        else:
            matches = matching.is_unchanged(entry.sketch, pixels(), known, caption)
        if matches:
            return Match(entry.id, entry.label, round(similarity, _SIMILARITY_DECIMALS))
    return None


def _id_text(name: str | int) -> str:
    """SQLite refuses lone surrogates, which a file's name can hold."""
    return str(name).encode(errors="backslashreplace").decode()


def _default_id(signature: Signature) -> str:
    content = signature.features.tobytes() + signature.caption.text.encode()
    return hashlib.blake2b(content, digest_size=_DEFAULT_ID_BYTES).hexdigest()
