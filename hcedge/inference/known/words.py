"""Comparing captions, in ways that survive OCR's mistakes with letters, spaces, punctuation and the order of lines."""

import hashlib
from dataclasses import dataclass
from difflib import SequenceMatcher

import regex

from hcedge.arrays import Floats
from hcedge.bundle.baseline import unit_length
from hcedge.inference.known.codes import CODE_BITS, signs

MOST_MISREAD = 2
"""If OCR slips in more places than this, then a replaced word is likelier to be one more slip."""

_PUNCTUATION = regex.compile(r"[^\p{Letter}\p{Mark}\p{Number}\p{Other_Symbol}\s]+")  # Emoji are "other symbols".
_WORD_BYTES = 3  # A difference of this many bytes of UTF-8, in two letters or more, may be a word such as "not".
_ANCHOR_LETTERS = 3
_MOST_LETTERS_ALIGNED = 1500  # Aligning takes quadratic time.


class Caption:
    """A cleaned caption. `read` says whether OCR read it from the picture."""

    def __init__(self, text: str, read: bool) -> None:
        self.text, self.read = text, read
        self.words = _PUNCTUATION.sub("", text.casefold()).split()
        self.letters = "".join(self.words)
        self.trigrams = _trigrams(self.letters)

    def share_in(self, other: "Caption") -> float:
        """Return the share of this caption's trigrams that the other has too. An empty caption is in every other."""
        return len(self.trigrams & other.trigrams) / len(self.trigrams) if self.letters else 1.0

    def projections(self) -> Floats:
        hashes = (hashlib.blake2b(part.encode(), digest_size=CODE_BITS // 8).digest() for part in self.trigrams)
        return unit_length(signs(b"".join(hashes)).sum(axis=0))


@dataclass
class Changes:
    """What was done to a known caption, beyond misreading it."""

    replaced: bool = False
    """A word stands in the place of another."""
    overwritten: bool = False
    """Several words at the start or the end are others, as they also are where a watermark lies over them."""
    reworded: bool = False
    """A word was put in or taken out between others, which can reverse the meaning."""
    extended: bool = False
    """There are new words anywhere, at the start and the end included."""
    misread: int = 0
    """In how many places the letters differ by less than a word."""


def changes(known: Caption, caption: Caption) -> Changes:
    """Align the two captions' letters, and judge each gap between the stretches that they share."""
    old, new, found = known.letters[:_MOST_LETTERS_ALIGNED], caption.letters[:_MOST_LETTERS_ALIGNED], Changes()
    *blocks, end = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    anchors = [block for block in blocks if block.size >= min(_ANCHOR_LETTERS, len(old))]
    old_start = new_start = 0
    for place, anchor in enumerate([*anchors, end]):
        lost, gained = old[old_start : anchor.a], new[new_start : anchor.b]
        old_start, new_start = anchor.a + anchor.size, anchor.b + anchor.size
        if known.read or caption.read:
            is_other = SequenceMatcher(None, lost, gained).ratio() < 0.5
            is_lost, is_gained = is_other and _is_word(lost, caption), is_other and _is_word(gained, known)
        else:
            is_lost, is_gained = bool(lost), bool(gained)
        found.extended |= is_gained
        if 0 < place < len(anchors):
            found.replaced |= is_lost and is_gained and len(gained) <= 4 * len(lost)
            found.reworded |= is_lost or is_gained
            found.misread += not (is_lost or is_gained)
        elif is_lost and is_gained and len(gained) <= 2 * len(lost):  # Far more words are a screenshot's or a credit.
            is_one_word = any(lost in word for word in known.words)
            found.replaced |= is_one_word
            found.overwritten |= not is_one_word
    return found


def _is_word(letters: str, other: Caption) -> bool:
    """Whether the letters are more than a slip of OCR's, and are not a line that it read in another order."""
    if len(letters) < 2 or len(letters.encode()) < _WORD_BYTES:
        return False
    parts = _trigrams(letters)
    return len(parts) < 4 or len(parts & other.trigrams) < 0.8 * len(parts)


def _trigrams(letters: str) -> set[str]:
    """Every run of three letters. A shorter text is its own only trigram."""
    return {letters[start : start + 3] for start in range(max(len(letters) - 2, 1))} - {""}
