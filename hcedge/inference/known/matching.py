"""Deciding whether a meme is a copy of a remembered one.

A blocked meme is matched loosely, so that an edit does not get it through. An allowed meme is matched strictly, so
that an edit does not inherit the allowance. `benchmarks/known.py` measures these limits on other memes than those that
they were chosen on.
"""

import numpy as np

from hcedge.arrays import Floats
from hcedge.inference.known.signature import Caption, trigrams

# The least cosine between two pictures. The less the captions prove, the more the pictures must.
_PICTURE_LIMIT = 0.45
_PICTURE_LIMIT_WITH_FEW_WORDS = 0.75
_PICTURE_LIMIT_WITHOUT_WORDS = 0.9
_FEW_TRIGRAMS = 8

# A crop only loses words and a screenshot only adds them, so most of the shorter caption must be in the longer one.
_SHARED_OF_SHORTER = 0.7
# This much of the remembered caption must be left. OCR drops a whole line once a crop has cut into it.
_KEPT_WHEN_READ = 0.25
_KEPT_WHEN_GIVEN = 0.5
# If each caption has more letters than this in words that the other lacks, a phrase was replaced and not misread.
_MOST_LETTERS_MISREAD = 30

# The largest change in any region of a sketch, in levels of 0 to 255. Saving a JPEG again changes a region by about
# 1, a small added word by 4 or more, and a word at the edge of legibility by 1.5 or more.
_SAME_PICTURE = 3.0
_IDENTICAL_PICTURE = 1.0


def is_copy(similarity: float, known: Caption, caption: Caption) -> bool:
    """Whether a meme is a copy, perhaps an edited one, of a blocked meme. `similarity` is the pictures' cosine."""
    if similarity < _PICTURE_LIMIT:
        return False
    if not known.letters:
        # Words that OCR read are part of the picture, so the picture's limit judges them.
        return similarity >= _PICTURE_LIMIT_WITHOUT_WORDS and (caption.read or not caption.letters)
    if len(known.trigrams & caption.trigrams) < _FEW_TRIGRAMS and similarity < _PICTURE_LIMIT_WITH_FEW_WORDS:
        return False
    return _same_words(known, caption)


def is_unchanged(known_sketch: Floats, sketch: Floats, known: Caption, caption: Caption) -> bool:
    """Whether a meme is an allowed one with nothing added: each of its views is known, and its words are the same."""
    differences = sketch[:, None] - known_sketch[None]  # [views, known views, regions, projections]
    change = np.sqrt(np.square(differences).mean(axis=3)).max(axis=2).min(axis=1).max()
    if known.text.replace(" ", "") == caption.text.replace(" ", ""):
        return bool(change <= _SAME_PICTURE)
    # OCR seldom spells a caption as its transcription does, but it cannot find new words in an identical picture.
    return bool(change <= _IDENTICAL_PICTURE) and caption.read and _same_words(known, caption)


def shared_words(known: Caption, caption: Caption) -> float:
    """Return the share of the known caption's trigrams that the other has too. Two empty captions share all."""
    return len(known.trigrams & caption.trigrams) / len(known.trigrams) if known.letters else float(not caption.letters)


def _same_words(known: Caption, caption: Caption) -> bool:
    shared = len(known.trigrams & caption.trigrams)
    if not shared or shared < _SHARED_OF_SHORTER * min(len(known.trigrams), len(caption.trigrams)):
        return False
    if known.read or caption.read:
        replaced = min(_foreign_letters(known, caption), _foreign_letters(caption, known))
        return shared_words(known, caption) >= _KEPT_WHEN_READ and replaced <= _MOST_LETTERS_MISREAD
    # Given captions hold none of our OCR's mistakes, so even one word that was swapped for another is meant.
    lost = Caption(" ".join(sorted(set(known.words) - set(caption.words))), read=False)
    new = Caption(" ".join(sorted(set(caption.words) - set(known.words))), read=False)
    swapped = _foreign_letters(lost, new) and _foreign_letters(new, lost)
    return shared_words(known, caption) >= _KEPT_WHEN_GIVEN and not swapped


def _foreign_letters(caption: Caption, other: Caption) -> int:
    """Count the letters of the words that are neither a piece nor a slight misspelling of something in `other`."""
    return sum(
        len(word)
        for word in set(caption.words)
        if word not in other.letters and 2 * len(trigrams(word) & other.trigrams) < len(trigrams(word))
    )
