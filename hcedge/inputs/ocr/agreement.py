"""Comparing two readings by their words."""

import unicodedata
from collections import Counter
from collections.abc import Iterable


def words(text: str) -> Counter[str]:
    """Count the runs of letters, digits and combining marks, in lower case. Indic vowel signs are such marks."""
    kept = (character if unicodedata.category(character)[0] in "LMN" else " " for character in text.lower())
    return Counter(unicodedata.normalize("NFC", "".join(kept)).split())


def word_agreement(expected: Iterable[str], found: Iterable[str]) -> float:
    """The share of the words of both readings that the other reading of the same meme has too, in any order.

    This is the F1 score over all the memes' words, so lost words and invented words both lower it. It is 1 if neither
    side has any word.
    """
    pairs = [(words(ours), words(theirs)) for ours, theirs in zip(expected, found, strict=True)]
    total = sum(ours.total() + theirs.total() for ours, theirs in pairs)
    return 2 * sum((ours & theirs).total() for ours, theirs in pairs) / total if total else 1.0
