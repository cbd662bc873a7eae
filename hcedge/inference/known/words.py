"""Comparing captions, in ways that survive OCR's mistakes with letters, spaces, punctuation and the order of lines."""

import hashlib
from dataclasses import dataclass
from difflib import SequenceMatcher

import regex

from hcedge.arrays import Floats
from hcedge.bundle.baseline import unit_length
from hcedge.inference.known.codes import CODE_BITS, signs

MOST_MISREAD = 1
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
    """Other letters stand in the place of a word."""
    swapped: bool = False
    """Those letters look like another word, and not like OCR's nonsense."""
    overwritten: bool = False
    """The same for several words at the start or the end, which is also how a watermark over them reads."""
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
        is_inside = 0 < place < len(anchors)
        found.reworded |= is_inside and (is_lost or is_gained)
        found.misread += is_inside and not (is_lost or is_gained)
        # At either end, far more letters than were lost are a screenshot's or a credit.
        if is_lost and is_gained and (is_inside or len(gained) <= 2 * len(lost)):
            found.replaced = True
            if _are_alike_words(lost, gained):
                is_within = is_inside or any(lost in word for word in known.words)
                found.swapped |= is_within
                found.overwritten |= not is_within
    return found


def _is_word(letters: str, other: Caption) -> bool:
    """Whether the letters are more than a slip of OCR's, and are not a line that it read in another order."""
    if len(letters) < 2 or len(letters.encode()) < _WORD_BYTES:
        return False
    parts = _trigrams(letters)
    return len(parts) < 4 or len(parts & other.trigrams) < 0.8 * len(parts)


def _are_alike_words(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return not any(map(str.isdigit, first + second)) and len(longer) <= 2 * len(shorter)


def _trigrams(letters: str) -> set[str]:
    """Every run of three letters. A shorter text is its own only trigram."""
    return {letters[start : start + 3] for start in range(max(len(letters) - 2, 1))} - {""}
